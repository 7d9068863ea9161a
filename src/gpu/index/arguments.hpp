// What the host and the indexer's kernels agree on.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/jobs.hpp"
#include "core/schedule/schedule.hpp"

namespace lkv::gpu {

// Under `select`, a query token has a row of scratch memory. It holds each key's rank, and then for each quad of four
// neighbouring keys their peak: the first 15 bits of the best rank, in 16. Both are written for whole octets of quads,
// with 0 past what the token sees.
constexpr int kQuadKeys = 4;
constexpr int kOctetQuads = 8;
constexpr int kOctetKeys = kOctetQuads * kQuadKeys;
constexpr int kPeakBits = 15;
constexpr int kPeakShift = 32 - kPeakBits;

struct IndexArguments {
  IndexJob job;       // under `select`, its scores are the scratch memory, which starts with the launch's first token
  TokenRange tokens;  // the launch's query tokens, counted through the batch
  Divider by_page_size;
  Divider by_q_len;
  uint64_t page_limit = 0;   // a good entry of the table is under this, when read as unsigned
  int64_t peaks_offset = 0;  // in a row of scratch memory

  // How a request's query tokens are counted through the batch, less how QuerySpan counts them.
  [[nodiscard]] LKV_SHARED int32_t tokens_before(int32_t request) const {
    return job.problem.qo_indptr ? 0 : request * job.problem.q_len;
  }

  // A query token's scores, or its scratch memory.
  [[nodiscard]] LKV_SHARED uint8_t* row_of(int32_t request, int32_t token) const {
    return job.selects ? job.scores.row(0, tokens_before(request) + token - tokens.begin, 0)
                       : job.scores.row(request, token, 0);
  }
};

// Rounded up so that the ranks and the peaks both start at a cache line.
inline int64_t scratch_row_keys(const IndexJob& job) { return ceil_div(max(job.most_keys, 1), 256) * int64_t{256}; }

inline int64_t scratch_row_bytes(const IndexJob& job) {
  return scratch_row_keys(job) / kQuadKeys * int64_t{kQuadKeys * sizeof(uint32_t) + sizeof(uint16_t)};
}

// `select` scores as many query tokens at a time as fit in 64 MiB, and at least one. The first `reserved` bytes of the
// workspace are not its to use.
inline size_t index_workspace_size(const IndexJob& job, int64_t reserved) {
  constexpr int64_t kUsualBytes = int64_t{64} << 20;
  const int64_t row = scratch_row_bytes(job);
  return job.selects ? min(reserved + job.problem.q_tokens * row, max(kUsualBytes, reserved + row)) : 0;
}

// Calls launch(IndexArguments) for each chunk of at most `most_tokens` query tokens. Only `select` has scratch memory.
template <class Launch>
void for_each_chunk(const IndexJob& job, int32_t most_tokens, void* scratch, size_t scratch_bytes, Launch launch) {
  const int32_t tokens = job.problem.q_tokens;
  const CacheView& cache = job.problem.cache;
  const bool is_int32 = job.problem.map.table && !job.problem.map.table.wide;
  const auto page_limit = static_cast<uint64_t>(is_int32 ? min(cache.pages, int64_t{1} << 31) : cache.pages);
  IndexArguments arguments{job, {}, Divider(cache.page_size), Divider(job.problem.q_len), page_limit};
  int32_t step = min(tokens, most_tokens);
  if (job.selects) {
    arguments.job.scores = {.base = static_cast<uint8_t*>(scratch), .token_stride = scratch_row_bytes(job)};
    arguments.peaks_offset = scratch_row_keys(job) * int64_t{sizeof(uint32_t)};
    step = min(step, static_cast<int32_t>(scratch_bytes / scratch_row_bytes(job)));
  }
  for (int32_t first = 0; first < tokens; first += step) {
    arguments.tokens = {first, min(first + step, tokens)};
    launch(arguments);
  }
}

}  // namespace lkv::gpu
