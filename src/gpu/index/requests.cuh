// Whose a query token is, and whether that request's lengths and pages are good.
#pragma once

#include "gpu/index/arguments.hpp"
#include "gpu/wave.cuh"

namespace lkv::gpu {

// With a bad length or a bad range of query tokens, it has no keys.
__device__ __forceinline__ Job job_of(const Problem& problem, int request) {
  const TokenSpan keys = problem.tokens_of(request);
  const QuerySpan queries = problem.queries_of(request);
  return {keys.first_entry, request, queries.valid ? keys.length : 0, queries, keys.valid && queries.valid};
}

// Those of a request's query tokens that are the launch's, counted within the request.
__device__ __forceinline__ TokenRange launched_tokens(const IndexArguments& arguments, const Job& job) {
  const int first = arguments.tokens_before(job.request) + job.queries.first_token;
  return {clamp(arguments.tokens.begin - first, 0, job.queries.count),
          clamp(arguments.tokens.end - first, 0, job.queries.count)};
}

// The request of a token that is counted through the batch, or -1 for padding. Where a bad qo_indptr gives a token to
// several requests, a good one has it. A whole wave asks.
template <class Wave>
__device__ __forceinline__ int owner_of(const Problem& problem, int token) {
  if (!problem.qo_indptr) return token / problem.q_len;
  constexpr uint32_t kGood = 1U << 31;
  uint32_t best = 0;
  LKV_KEEP_ROLLED
  for (int request = Wave::lane(); request < problem.batch; request += Wave::kLanes) {
    const QuerySpan span = problem.queries_of(request);
    const bool has_it = token >= span.first_token && token < span.first_token + span.count;
    if (has_it) best = max(best, (request + 1) | (span.valid ? kGood : 0));
  }
  return static_cast<int>(Wave::reduce_max(best) & ~kGood) - 1;
}

// A thread's loads go out Batch at a time.
template <int Threads, int Batch, class Entry>
__device__ __forceinline__ bool finds_a_bad_page(const Entry* entries, int count, int64_t pages, int thread) {
  bool found = false;
  LKV_KEEP_ROLLED
  for (int first = thread; first < count; first += Batch * Threads) {
    Entry loaded[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) loaded[i] = entries[min(first + i * Threads, count - 1)];
#pragma unroll
    for (int i = 0; i < Batch; ++i) found |= static_cast<uint64_t>(int64_t{loaded[i]}) >= static_cast<uint64_t>(pages);
  }
  return found;
}

// In this thread's share of a request's query tokens and pages.
template <int Threads>
__device__ __forceinline__ bool finds_a_fault(const IndexArguments& arguments, const Job& job, int thread) {
  const Problem& problem = arguments.job.problem;
  bool found = !job.valid;
  // Without a table, the pages are a range that tokens_of has checked.
  if (const Indices& table = problem.map.table; table && job.length > 0) {
    constexpr int kBatch = min(2048 / Threads, 8);
    const int count = arguments.by_page_size(job.length - 1) + 1;
    found |= table.wide ? finds_a_bad_page<Threads, 2>(static_cast<const int64_t*>(table.data) + job.first_entry, count,
                                                       problem.cache.pages, thread)
                        : finds_a_bad_page<Threads, kBatch>(static_cast<const int32_t*>(table.data) + job.first_entry,
                                                            count, problem.cache.pages, thread);
  }
  LKV_KEEP_ROLLED
  for (int i = thread; i < job.queries.count; i += Threads) {
    const int keys = problem.seen_by(job.request, job.queries, i, job.length);
    found |= keys < 0 || keys > arguments.job.most_keys;
  }
  return found;
}

}  // namespace lkv::gpu
