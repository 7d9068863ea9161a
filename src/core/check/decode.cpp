// Turns a decode call's arguments into a Problem for each of its caches.
#include <cmath>
#include <optional>

#include "core/check/requests.hpp"

namespace lkv {
namespace {

constexpr DtypeSet kQueryTypes{LKV_BFLOAT16, LKV_FLOAT16, LKV_FLOAT32, LKV_FLOAT8_E4M3, LKV_FLOAT8_E4M3_FNUZ};

constexpr CacheNames kExtraNames{"extra_cache",      "extra_cache.data",   "extra_cache.scale",
                                 "extra_cache.rope", "extra_cache.format", "extra_cache.latent_dim"};

// Each query token's slots in one cache.
struct SlotLists {
  Argument indices;
  Argument lengths;
};

struct ExtraCache {
  CheckedCache cache;
  SlotLists lists;
};

void require_with(const char* needed, bool is_given, const char* name, bool dependent_is_given) {
  if (dependent_is_given && !is_given) fail(LKV_ERROR_VALUE, name, " is given without ", needed, ", which it needs");
}

class DecodeCheck {
 public:
  DecodeCheck(const lkv_decode_args& args, DecodeJob& job)
      : args_(args),
        job_(job),
        problem_(job.problem),
        cache_(check_cache(args.cache)),
        q_({"q"}, args.q, kQueryTypes),
        q_rope_({"q_rope"}, args.q_rope, q_ ? DtypeSet{q_.dtype()} : kQueryTypes),
        q_scale_({"q_scale"}, args.q_scale, kFloat32),
        requests_(args, q_, problem_),
        lists_{{{"indices"}, args.indices, kIntegers}, {{"lengths"}, args.lengths, kIntegers}},
        sink_({"sink"}, args.sink, kFloat32) {}

  lkv_device run(Purpose purpose) {
    problem_.cache = cache_.view;
    q_.require_given();
    cache_.data.require_beside({&q_, &q_rope_, &q_scale_, &lists_.indices, &lists_.lengths, &sink_});
    requests_.require_beside(cache_.data);
    check_pairing(cache_);
    check_query_type();
    check_query_rows();
    requests_.count_queries();
    check_addressing();
    check_options();
    check_extra_cache();
    check_outputs(purpose);
    if (extra_) describe_extra_cache(*extra_);
    return cache_.data.device();
  }

 private:
  void check_pairing(const CheckedCache& cache) const {
    require_contents(cache, false);
    if (q_.element_bytes() == 2 && cache.data.element_bytes() == 2 && q_.dtype() != cache.data.dtype()) {
      fail(LKV_ERROR_TYPE, "q has dtype ", dtype_name(q_.dtype()), "; a 16-bit query must have the cache's dtype, ",
           dtype_name(cache.data.dtype()));
    }
  }

  void check_query_type() {
    const bool is_fp8 = q_.element_bytes() == 1;
    const bool is_scaled = q_scale_ || args_.q_scale_value != 0;
    if (is_fp8 && !is_scaled) fail(LKV_ERROR_VALUE, "q_scale is missing; an fp8 q needs one");
    if (is_scaled && !is_fp8) {
      fail(LKV_ERROR_VALUE, "q_scale is given, but q has dtype ", dtype_name(q_.dtype()), "; only an fp8 q takes one");
    }
    problem_.q_scale = check_factor(q_scale_, args_.q_scale_value);
    problem_.q_type = static_cast<Scalar>(q_.dtype());
    problem_.out_type = is_fp8 ? Scalar::kBf16 : problem_.q_type;
  }

  void check_query_rows() {
    const CacheView& cache = cache_.view;
    q_.require_ndim(3, 4, "[batch, q_len, heads, width] or [tokens, heads, width]");
    if (q_rope_) {
      q_.require_shape(q_.shape().with_last(cache.latent_dim), "beside q_rope, its rows are the cache's latent part");
      q_rope_.require_shape(q_.shape().with_last(cache.rope_dim), "q's shape with the cache's rope_dim last");
    } else {
      q_.require_shape(q_.shape().with_last(cache.latent_dim + cache.rope_dim), "its rows are as wide as the cache's");
    }
    q_.require_vector_alignment();
    q_rope_.require_vector_alignment();
    problem_.q_latent = requests_.rows_of(q_);
    problem_.q_rope =
        q_rope_ ? requests_.rows_of(q_rope_) : shifted(problem_.q_latent, cache.latent_dim * q_.element_bytes());
  }

  void check_addressing() {
    const bool is_sparse = static_cast<bool>(lists_.indices);
    require_with("indices", is_sparse, "lengths", static_cast<bool>(lists_.lengths));
    require_with("indices", is_sparse, "extra_cache", args_.extra_cache != nullptr);
    if (args_.window < 0) fail(LKV_ERROR_VALUE, "window is ", args_.window, "; it must not be negative");
    problem_.window = static_cast<int32_t>(min(args_.window, kMaxLength));
    if (!is_sparse) return requests_.map_pages();
    requests_.refuse_pages_beside(lists_.indices);
    if (args_.window != 0) fail(LKV_ERROR_VALUE, "indices and window are both given; at most one may be");
    map_slots(lists_, problem_);
  }

  void map_slots(const SlotLists& lists, Problem& problem) const {
    const Argument& indices = lists.indices;
    indices.require_ndim(2, 3, "[batch, q_len, topk] or [tokens, topk]");
    const int64_t topk = indices.width();
    const bool has_token_axis = q_.ndim() == 4 || indices.ndim() == 3;
    indices.require_shape(has_token_axis ? Shape{problem.batch, problem.q_len, topk} : Shape{problem.batch, topk},
                          "a row of slots for each query token");
    if (topk > kMaxLength) {
      fail(LKV_ERROR_VALUE, indices.name(), " has shape ", indices.shape(), "; topk may be at most ", kMaxLength);
    }
    problem.sparse = true;
    problem.map.table = indices.indices();
    problem.map.entries = topk;
    problem.map.table_stride = indices.stride(0);
    problem.map.token_stride = indices.stride(indices.ndim() - 2);
    requests_.map_lengths(lists.lengths, problem);
  }

  void check_extra_cache() {
    const bool is_given = args_.extra_cache != nullptr;
    require_with("extra_cache", is_given, "extra_indices", args_.extra_indices.dtype != LKV_ABSENT);
    require_with("extra_cache", is_given, "extra_lengths", args_.extra_lengths.dtype != LKV_ABSENT);
    if (!is_given) return;
    const auto& [cache, lists] = extra_.emplace(ExtraCache{
        check_cache(args_.extra_cache, kExtraNames),
        {{{"extra_indices"}, args_.extra_indices, kIntegers}, {{"extra_lengths"}, args_.extra_lengths, kIntegers}}});
    lists.indices.require_given();
    cache_.data.require_beside({&cache.data, &lists.indices, &lists.lengths});
    check_pairing(cache);
    if (cache.view.latent_dim != cache_.view.latent_dim || cache.view.rope_dim != cache_.view.rope_dim) {
      fail(LKV_ERROR_VALUE, "extra_cache has rows of ", cache.view.latent_dim, " + ", cache.view.rope_dim,
           "; they must be as wide as the cache's, ", cache_.view.latent_dim, " + ", cache_.view.rope_dim);
    }
  }

  // It comes last, since it starts from the finished first Problem.
  void describe_extra_cache(const ExtraCache& given) {
    Problem& extra = job_.extra.emplace(problem_);
    extra.cache = given.cache.view;
    map_slots(given.lists, extra);
    if (problem_.map.entries + extra.map.entries > kMaxLength) {
      fail(LKV_ERROR_VALUE, "indices and extra_indices have lists of ", problem_.map.entries, " and ",
           extra.map.entries, "; together they may have at most ", kMaxLength);
    }
  }

  void check_options() {
    if (!std::isfinite(args_.sm_scale)) fail(LKV_ERROR_VALUE, "sm_scale is ", args_.sm_scale, "; it must be finite");
    check_flags(args_.flags, LKV_NOT_CAUSAL | LKV_BATCH_INVARIANT | LKV_VALIDATE | LKV_LSE_WITHOUT_SINK);
    problem_.sm_scale = args_.sm_scale;
    problem_.causal = (args_.flags & LKV_NOT_CAUSAL) == 0 && !problem_.sparse;
    problem_.batch_invariant = (args_.flags & LKV_BATCH_INVARIANT) != 0;

    sink_.require_shape({problem_.heads}, "a score for each head");
    problem_.sink = reinterpret_cast<const float*>(sink_.data());
    problem_.lse_without_sink = problem_.sink != nullptr && (args_.flags & LKV_LSE_WITHOUT_SINK) != 0;
  }

  void check_outputs(Purpose purpose) {
    const Argument out({"out"}, args_.out, {static_cast<lkv_dtype>(problem_.out_type)});
    const Argument lse({"lse"}, args_.lse, kFloat32, LastAxis::kAnyStride);
    const Argument workspace = check_workspace(args_.workspace, args_.workspace_bytes, cache_.data.device());
    if (purpose == Purpose::kRun) out.require_given();
    out.require_shape(q_.shape().with_last(cache_.view.latent_dim), "q's shape with the cache's latent_dim last");
    lse.require_shape(q_.shape().without_last(), "q's shape without the last axis");
    cache_.data.require_beside({&out, &lse});
    out.require_vector_alignment();

    require_apart_from_inputs(out);
    require_apart_from_inputs(lse);
    require_apart_from_inputs(workspace);
    lse.require_sole_owner({&out});
    workspace.require_sole_owner({&out, &lse});
    problem_.out = requests_.rows_of(out);
    problem_.lse = requests_.rows_of(lse);
  }

  void require_apart_from_inputs(const Argument& written) const {
    if (!written) return;
    written.require_sole_owner({&cache_.data, &cache_.scale, &cache_.rope, &q_, &q_rope_, &q_scale_, &lists_.indices,
                                &lists_.lengths, &sink_});
    requests_.require_apart_from(written);
    if (!extra_) return;
    const auto& [cache, lists] = *extra_;
    written.require_sole_owner({&cache.data, &cache.scale, &cache.rope, &lists.indices, &lists.lengths});
  }

  const lkv_decode_args& args_;
  DecodeJob& job_;
  Problem& problem_;
  CheckedCache cache_;
  Argument q_, q_rope_, q_scale_;
  Requests requests_;
  SlotLists lists_;
  Argument sink_;
  std::optional<ExtraCache> extra_;
};

}  // namespace

Checked<DecodeJob> check_decode(const lkv_decode_args& args, Purpose purpose) {
  Checked<DecodeJob> checked;
  checked.device = DecodeCheck(args, checked.job).run(purpose);
  return checked;
}

Argument check_workspace(void* memory, size_t bytes, lkv_device device) {
  if (memory == nullptr && bytes == 0) return {};
  if (bytes > kMaxElements) {
    fail(LKV_ERROR_VALUE, "workspace has ", bytes, " bytes; it may have at most ", kMaxElements);
  }
  if (reinterpret_cast<uintptr_t>(memory) % kVectorBytes != 0) {
    fail(LKV_ERROR_VALUE, "workspace is at address ", memory, "; it must be aligned to ", kVectorBytes, " bytes");
  }
  return {{"workspace"}, {memory, device, LKV_UINT8, 1, {static_cast<int64_t>(bytes)}, {1}}, {LKV_UINT8}};
}

}  // namespace lkv
