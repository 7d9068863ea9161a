// Whose a query token is, and whether that request's lengths and pages are good.
#pragma once

#include "hip/index/block_sums.cuh"
#include "hip/isa/registers.cuh"

namespace lkv::hip {

// All threads of the block make the same one.
struct QueryToken {
  Job job;            // without queries for a token of padding
  int32_t token = 0;  // as HeadRows counts it
  int32_t seen = 0;

  // `number` counts through the batch.
  __device__ QueryToken(const IndexArguments& arguments, int number, ThreadSums& sums) : token(number) {
    const Problem& problem = arguments.job.problem;
    const int request = problem.qo_indptr ? ragged_owner(problem, number) : number / problem.q_len;
    if (request < 0) return;
    const TokenSpan keys = problem.tokens_of(request);
    job = {keys.first_entry, request, keys.length, problem.queries_of(request)};
    token -= arguments.tokens_before(request);
    seen = problem.seen_by(request, job.queries, token - job.queries.first_token, job.length);
    job.valid = !sums.any(!keys.valid || !job.queries.valid || finds_a_fault(arguments.job));
  }

 private:
  // -1 for padding. Where a bad qo_indptr gives a token to several requests, a good one has it.
  __device__ static int ragged_owner(const Problem& problem, int token) {
    constexpr uint32_t kGood = 1U << 31;
    uint32_t best = 0;
    LKV_KEEP_ROLLED
    for (int request = Wave::lane(); request < problem.batch; request += Wave::kLanes) {
      const QuerySpan span = problem.queries_of(request);
      const bool has_it = token >= span.first_token && token < span.first_token + span.count;
      if (has_it) best = max(best, (request + 1) | (span.valid ? kGood : 0));
    }
    return uniform(static_cast<int>(Wave::reduce_max(best) & ~kGood)) - 1;
  }

  // In this thread's share of the request's query tokens and pages.
  [[nodiscard]] __device__ bool finds_a_fault(const IndexJob& index) const {
    const Problem& problem = index.problem;
    bool found = false;
    LKV_KEEP_ROLLED
    for (int i = thread_index(); i < job.queries.count; i += kListThreads) {
      const int keys = problem.seen_by(job.request, job.queries, i, job.length);
      found |= keys < 0 || keys > index.most_keys;
    }
    LKV_KEEP_ROLLED
    for (int64_t i = thread_index(); i * problem.cache.page_size < job.length; i += kListThreads) {
      found |=
          static_cast<uint64_t>(problem.map.page(job.first_entry + i)) >= static_cast<uint64_t>(problem.cache.pages);
    }
    return found;
  }
};

}  // namespace lkv::hip
