// Whose a query token is, and whether that request's lengths and pages are good.
#pragma once

#include "gpu/index/arguments.hpp"
#include "gpu/index/block_sums.cuh"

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
__device__ __forceinline__ int owner_of(const IndexArguments& arguments, int token) {
  const Problem& problem = arguments.job.problem;
  if (!problem.qo_indptr) return arguments.by_q_len(token);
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

// Of this thread's share of the entries, where a negative one is the highest. Its loads go out Batch at a time.
template <int Threads, int Batch, class Unsigned>
__device__ __forceinline__ Unsigned highest_page(const Unsigned* entries, int count, int thread) {
  Unsigned highest = 0;
  LKV_KEEP_ROLLED
  for (int first = 0; first < count; first += Batch * Threads) {
    const Unsigned* own = entries + first + thread;
    Unsigned loaded[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) loaded[i] = i * Threads < count - first - thread ? own[i * Threads] : 0;
#pragma unroll
    for (const Unsigned page : loaded) highest = max(highest, page);
  }
  return highest;
}

// In this thread's share of a request's query tokens and pages.
template <int Threads>
__device__ __forceinline__ bool finds_a_fault(const IndexArguments& arguments, const Job& job, int thread) {
  const Problem& problem = arguments.job.problem;
  bool found = !job.valid;
  // Without a table, the pages are a range that tokens_of has checked.
  if (const Indices& table = problem.map.table; table && job.length > 0) {
    constexpr int kBatch = min(2048 / Threads, 16);
    const int count = arguments.by_page_size(job.length - 1) + 1;
    const uint64_t highest =
        table.wide
            ? highest_page<Threads, 4>(static_cast<const uint64_t*>(table.data) + job.first_entry, count, thread)
            : highest_page<Threads, kBatch>(static_cast<const uint32_t*>(table.data) + job.first_entry, count, thread);
    found |= highest >= arguments.page_limit;
  }
  // Otherwise the last query token sees all the keys.
  if (!problem.visible) return found || job.length > arguments.job.most_keys;
  LKV_KEEP_ROLLED
  for (int i = thread; i < job.queries.count; i += Threads) {
    const int keys = problem.seen_by(job.request, job.queries, i, job.length);
    found |= keys < 0 || keys > arguments.job.most_keys;
  }
  return found;
}

// All threads of a block make the same one.
template <class Block>
struct QueryToken {
  Job job;        // without queries for a token of padding. It is valid only if all of its request is
  int32_t token;  // as HeadRows counts it
  int32_t seen = 0;

  // `number` counts through the batch. This ends with a barrier.
  __device__ QueryToken(const IndexArguments& arguments, int number, BlockSums<Block>& sums) : token(number) {
    const Problem& problem = arguments.job.problem;
    if (const int owner = owner_of<Block>(arguments, number); owner >= 0) {
      job = job_of(problem, owner);
      token -= arguments.tokens_before(owner);
      seen = problem.seen_by(owner, job.queries, token - job.queries.first_token, job.length);
    }
    const bool fault = finds_a_fault<Block::kThreads>(arguments, job, Block::thread());
    job.valid = !Block::any(sums, fault);
  }

  [[nodiscard]] __device__ uint8_t* row(const IndexArguments& arguments) const {
    return arguments.row_of(job.request, token);
  }
};

}  // namespace lkv::gpu
