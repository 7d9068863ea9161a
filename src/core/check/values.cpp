// Checks the contents of index arrays and scales, on the host. Problem decides what is valid, as it does for the
// kernels; this file finds the words. Table entries past a request's length, or before its window, are never read.
#include <cmath>
#include <vector>

#include "core/check/check.hpp"
#include "core/format/codec.hpp"

namespace lkv {
namespace {

void check_scale(const char* name, Factor factor) {
  if (!std::isfinite(factor.stored()) || factor.stored() == 0) {
    fail(LKV_ERROR_VALUE, name, " is ", factor.stored(), "; it must be finite and not zero");
  }
}

void check_indptr(const char* name, Indices indptr, int32_t batch, int64_t limit, const char* limit_name) {
  for (int64_t i = 0; i <= batch; ++i) {
    if (indptr[i] < 0 || indptr[i] > limit) {
      fail(LKV_ERROR_VALUE, Name{name, i}, " is ", indptr[i], "; it must be 0 to ", limit, ", ", limit_name);
    }
    if (i > 0 && indptr[i] < indptr[i - 1]) {
      fail(LKV_ERROR_VALUE, Name{name, i}, " is ", indptr[i], " after ", indptr[i - 1], "; it must never fall");
    }
  }
}

[[noreturn]] void refuse_length(const Problem& problem, int32_t request) {
  const PageMap& map = problem.map;
  const int64_t pages = map.indptr ? map.indptr[request + 1] - map.indptr[request] : map.entries;
  const int32_t page_size = problem.cache.page_size;
  if (!map.lengths) {
    fail(LKV_ERROR_VALUE, "kv_indptr gives request ", request, " ", pages, " pages of ", page_size,
         "; a request may have at most ", kMaxLength, " tokens");
  }
  fail(LKV_ERROR_VALUE, Name{"seq_lens", request}, " is ", map.lengths[request], "; it must be 0 to ",
       min(min(pages, kMaxLength) * page_size, kMaxLength), ", since ", map.indptr ? "kv_indptr" : "block_table",
       " gives the request ", pages, " pages of ", page_size);
}

void check_pages(const Problem& problem, int32_t request, TokenSpan tokens) {
  const CacheView& cache = problem.cache;
  const int64_t used = ceil_div<int64_t>(tokens.length, cache.page_size);
  int64_t first = 0;
  if (problem.window != 0) {
    const QuerySpan queries = problem.queries_of(request);
    const TokenRange attended = problem.attended_by(request, queries, 0, queries.count, tokens.length);
    first = attended.end == 0 ? used : attended.begin / cache.page_size;
  }
  for (int64_t i = first; i < used; ++i) {
    const int64_t page = problem.map.page(tokens.first_entry + i);
    if (page >= 0 && page < cache.pages) continue;
    fail(LKV_ERROR_VALUE,
         problem.map.indptr ? text("kv_indices[", tokens.first_entry + i) : text("block_table[", request, ", ", i),
         "] is ", page, "; it must be one of the cache's ", cache.pages, " pages");
  }
}

void check_visible(const Problem& problem, int32_t request, int32_t length) {
  const QuerySpan queries = problem.queries_of(request);
  for (int32_t i = 0; i < queries.count; ++i) {
    if (problem.seen_by(request, queries, i, length) >= 0) continue;
    fail(LKV_ERROR_VALUE, "visible is ", problem.visible[request * problem.visible_stride + queries.first_token + i],
         " for token ", i, " of request ", request, "; it must be 0 to the request's length, ", length);
  }
}

void check_dense(const Problem& problem) {
  const PageMap& map = problem.map;
  if (problem.qo_indptr) check_indptr("qo_indptr", problem.qo_indptr, problem.batch, problem.q_tokens, "q's tokens");
  if (map.indptr) {
    check_indptr("kv_indptr", map.indptr, problem.batch, map.entries,
                 map.table ? "the size of kv_indices" : "the cache's pages");
  }
  for (int32_t request = 0; request < problem.batch; ++request) {
    const TokenSpan tokens = problem.tokens_of(request);
    if (!tokens.valid) refuse_length(problem, request);
    if (problem.visible) check_visible(problem, request, tokens.length);
    if (map.table) check_pages(problem, request, tokens);
  }
}

// `prefix` starts the names of its arguments.
void check_sparse(const Problem& problem, const char* prefix) {
  const PageMap& map = problem.map;
  const int64_t slots = problem.cache.slots();
  for (int64_t token = 0; token < problem.q_tokens && (map.entries != 0 || problem.visible); ++token) {
    const int64_t request = token / problem.q_len;
    const int64_t first = request * map.table_stride + token % problem.q_len * map.token_stride;
    const int64_t length =
        problem.visible ? problem.visible[request * problem.visible_stride + token % problem.q_len] : map.entries;
    if (length < 0 || length > map.entries) {
      fail(LKV_ERROR_VALUE, prefix, "lengths has ", length, " for query token ", token, "; it must be 0 to ",
           map.entries, ", the length of its list");
    }
    for (int64_t i = 0; i < length; ++i) {
      if (map.table[first + i] < slots) continue;
      fail(LKV_ERROR_VALUE, prefix, "indices has ", map.table[first + i], " at entry ", i, " of query token ", token,
           "; it must be one of the cache's ", slots, " slots, or negative to skip");
    }
  }
}

void check_slots(Indices slots, int64_t count, const CacheView& cache) {
  for (int64_t i = 0; slots && i < count; ++i) {
    if (slots[i] < cache.slots()) continue;
    fail(LKV_ERROR_VALUE, Name{"slots", i}, " is ", slots[i], "; it must be one of the cache's ", cache.slots(),
         " slots, or negative to skip");
  }
}

// Points views of device memory at copies on the host.
class HostCopies {
 public:
  HostCopies(const Backend& backend, Queue queue) : backend_(backend), queue_(queue) {}

  void fetch(Indices& indices, int64_t count) {
    if (!indices || count <= 0) return;
    std::vector<uint8_t>& copy = copies_.emplace_back(count * (indices.wide ? sizeof(int64_t) : sizeof(int32_t)));
    backend_.read(copy.data(), indices.data, copy.size(), queue_);
    indices.data = copy.data();
  }

  void fetch(Plane& plane, const SourceRows& rows, int32_t width) {
    if (rows.count == 0 || width == 0) return;
    const uint8_t* last = plane.row(rows.count / rows.page_size - 1, rows.page_size - 1);
    std::vector<uint8_t>& copy = copies_.emplace_back(last - plane.base + int64_t{width} * bytes_of(rows.type));
    backend_.read(copy.data(), plane.base, copy.size(), queue_);
    plane.base = copy.data();
  }

  void fetch(Factor& factor) const {
    if (factor.address != nullptr) backend_.read(&factor.value, factor.address, sizeof factor.value, queue_);
    factor.address = nullptr;
  }

 private:
  const Backend& backend_;
  Queue queue_;
  std::vector<std::vector<uint8_t>> copies_;
};

// From the table's first entry to its last. On a device no stride is negative.
int64_t table_extent(const Problem& problem) {
  const PageMap& map = problem.map;
  if (map.indptr) return map.entries;
  if (problem.batch == 0 || map.entries == 0 || (problem.sparse && problem.q_len == 0)) return 0;
  return (problem.batch - 1) * map.table_stride + (problem.q_len - 1) * map.token_stride + map.entries;
}

int64_t visible_extent(const Problem& problem) {
  if (problem.qo_indptr || problem.q_tokens == 0) return problem.q_tokens;
  return (problem.batch - 1) * problem.visible_stride + problem.q_len;
}

void fetch(Problem& problem, HostCopies& copies) {
  copies.fetch(problem.map.table, table_extent(problem));
  copies.fetch(problem.map.indptr, int64_t{problem.batch} + 1);
  copies.fetch(problem.map.lengths, problem.batch);
  copies.fetch(problem.qo_indptr, int64_t{problem.batch} + 1);
  copies.fetch(problem.visible, visible_extent(problem));
  copies.fetch(problem.cache.tensor_scale);
  copies.fetch(problem.q_scale);
}

}  // namespace

void check_values(const CacheView& cache) { check_scale("cache.scale", cache.tensor_scale); }

void check_values(const DecodeJob& job) {
  const Problem& problem = job.problem;
  check_values(problem.cache);
  check_scale("q_scale", problem.q_scale);
  if (!problem.sparse) return check_dense(problem);
  check_sparse(problem, "");
  if (!job.extra) return;
  check_scale("extra_cache.scale", job.extra->cache.tensor_scale);
  check_sparse(*job.extra, "extra_");
}

void check_values(const IndexJob& job) {
  const Problem& problem = job.problem;
  check_dense(problem);
  for (int32_t request = 0; request < problem.batch; ++request) {
    const QuerySpan queries = problem.queries_of(request);
    const int32_t seen = problem.attended_by(request, queries, 0, queries.count, problem.tokens_of(request).length).end;
    if (seen <= job.most_keys) continue;
    fail(LKV_ERROR_VALUE, "scores has rows of ", job.most_keys, "; they must have at least ", seen,
         ", the keys that a query token of request ", request, " sees");
  }
}

void check_values(const GatherJob& job) {
  check_values(job.cache);
  check_slots(job.slots, job.count, job.cache);
}

void check_values(const AppendJob& job) {
  check_values(job.cache);
  check_slots(job.slots, job.rows.count, job.cache);
  if (const auto unfit = job.must_fit ? cpu::first_unfit_row(job) : std::nullopt) {
    const float scale = std::abs(job.cache.tensor_scale.get());
    const bool is_fnuz = format_row(job.cache.format).latent.codec == Codec::kFnuz;
    fail(LKV_ERROR_VALUE, "row ", unfit->index, " of kv has a largest magnitude of ", unfit->peak,
         "; under the fp8 scale ", scale, " it must be 0, or ", scale * (is_fnuz ? kFnuzLeastNormal : kE4m3LeastNormal),
         " to ", scale * (is_fnuz ? kFnuzMax : kE4m3Max),
         ". Give the cache a scale of your own, which saturates, or use a format with block scales");
  }
}

void check_values_on_device(const AppendJob& job, const Backend& backend, Queue queue) {
  AppendJob on_host = job;
  HostCopies copies(backend, queue);
  copies.fetch(on_host.slots, job.rows.count);
  copies.fetch(on_host.cache.tensor_scale);
  if (job.must_fit) {
    copies.fetch(on_host.rows.latent, job.rows, job.rows.latent_dim);
    copies.fetch(on_host.rows.rope, job.rows, job.rows.rope_dim);
  }
  check_values(on_host);
}

void check_values_on_device(const GatherJob& job, const Backend& backend, Queue queue) {
  GatherJob on_host = job;
  HostCopies copies(backend, queue);
  copies.fetch(on_host.slots, job.count);
  copies.fetch(on_host.cache.tensor_scale);
  check_values(on_host);
}

void check_values_on_device(const DecodeJob& job, const Backend& backend, Queue queue) {
  DecodeJob on_host = job;
  HostCopies copies(backend, queue);
  fetch(on_host.problem, copies);
  if (on_host.extra) fetch(*on_host.extra, copies);
  check_values(on_host);
}

void check_values_on_device(const IndexJob& job, const Backend& backend, Queue queue) {
  IndexJob on_host = job;
  HostCopies copies(backend, queue);
  fetch(on_host.problem, copies);
  check_values(on_host);
}

}  // namespace lkv
