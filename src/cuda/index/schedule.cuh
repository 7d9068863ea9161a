// Stream-K scheduling from the live lengths. Each warp works out its block's share for itself.
//
// A request's query tokens go in passes, and a pass goes over the keys in steps. All steps of all requests lie on one
// line, each as long as its cost, and the blocks take equal parts of it. The host keeps the line within 31 bits.
#pragma once

#include "cuda/index/traits.cuh"
#include "cuda/warp.cuh"
#include "gpu/index/requests.cuh"

namespace lkv::cuda::indexer {

// A block that starts another pass waits for its page numbers, and then for its keys. Each takes about a step.
constexpr int kStartUnits = 2;

// Some steps of one pass.
struct WorkItem {
  Job job;
  TokenRange tokens;  // counted within the request
  int first_step;
  int end_step;
  bool ends_pass;  // exactly one item does, even where the request has no keys
};

template <class T>
struct RequestWork {
  Job job;
  TokenRange tokens;
  int passes = 1;
  uint32_t pass_units;  // those of its start, and then its steps
  int cost_shift = 0;   // a unit costs 2 where its products take longer than its read

  __device__ RequestWork(const ScoreArguments& arguments, int request)
      : job(gpu::job_of(arguments.index.job.problem, request)),
        tokens{0, job.queries.count},
        pass_units(kStartUnits + ceil_div<uint32_t>(job.length, T::kStepKeys)) {
    if (arguments.one_pass_each) return;
    tokens = gpu::launched_tokens(arguments.index, job);
    const int count = tokens.end - tokens.begin;
    passes = arguments.by_pass_tokens(count + arguments.pass_tokens - 1);
    cost_shift = min(count, arguments.pass_tokens) * arguments.token_groups > T::kReadGroups ? 1 : 0;
  }

  [[nodiscard]] __device__ uint32_t cost() const { return passes * pass_units << cost_shift; }

  // Under the causal rule later tokens see more, so the passes alternate between the first tokens and the last.
  [[nodiscard]] __device__ TokenRange tokens_of(int pass, int pass_tokens) const {
    if (passes == 1) return tokens;
    const int begin = tokens.begin + (pass % 2 == 0 ? pass / 2 : passes - 1 - pass / 2) * pass_tokens;
    return {begin, min(begin + pass_tokens, tokens.end)};
  }
};

// A block's part of the line, counted from the start of the request in which it begins.
struct Share {
  int request = 0;
  uint32_t begin = 0;
  uint32_t end = 0;
};

// The lanes divide the batch among them, and then the part in which the share begins, until that is one request.
template <class T>
__device__ __forceinline__ Share find_share(const ScoreArguments& arguments) {
  Share share;
  uint32_t requests = arguments.index.job.problem.batch;
  do {
    const uint32_t lane_requests = ceil_div(requests, 32U);
    uint32_t cost = 0;
    LKV_KEEP_ROLLED
    for (uint32_t i = 0; i < lane_requests; ++i) {
      const uint32_t own = lane_index() * lane_requests + i;
      const RequestWork<T> work(arguments, share.request + static_cast<int>(min(own, requests - 1)));
      cost += own < requests ? work.cost() : 0;
    }
    if (share.end == 0) {
      const uint32_t total = __reduce_add_sync(kAllLanes, cost);
      const uint32_t length = arguments.by_blocks(static_cast<int32_t>(total + gridDim.x - 1));
      share = {0, length * blockIdx.x, min(length * (blockIdx.x + 1), total)};
      if (share.begin >= share.end) return {};
    }
    if (requests == 1) break;
    const bool is_before = sum_through_lane(cost) <= share.begin;
    const uint32_t skipped = __popc(__ballot_sync(kAllLanes, is_before)) * lane_requests;
    const uint32_t before = __reduce_add_sync(kAllLanes, is_before ? cost : 0);
    if (skipped >= requests) return {};  // only if a bad qo_indptr has made the line overflow
    share = {share.request + static_cast<int>(skipped), share.begin - before, share.end - before};
    requests = min(lane_requests, requests - skipped);
  } while (requests > 1);
  return share;
}

// Calls work(WorkItem) for each of the block's. A unit belongs to the block in whose share it starts.
template <class T, class Work>
__device__ __forceinline__ void for_each_item(const ScoreArguments& arguments, Work work) {
  LKV_KEEP_ROLLED
  for (Share share = find_share<T>(arguments); share.end > 0 && share.request < arguments.index.job.problem.batch;) {
    RequestWork<T> request(arguments, share.request);
    const uint32_t cost = uniform(static_cast<int>(request.cost()));
    const auto unit_at = [&](uint32_t place) { return (place + request.cost_shift) >> request.cost_shift; };
    const uint32_t first = unit_at(share.begin);
    const uint32_t end = unit_at(min(share.end, cost));
    const uint32_t pass = request.passes == 1 ? 0 : first / request.pass_units;
    const uint32_t pass_start = pass * request.pass_units;
    const uint32_t item_end = min(end, pass_start + request.pass_units);
    if (request.passes > 1 && item_end < end) {
      share.begin = item_end << request.cost_shift;
    } else {
      share = {share.request + 1, 0, share.end - min(share.end, cost)};
    }
    const WorkItem item{request.job, request.tokens_of(static_cast<int>(pass), arguments.pass_tokens),
                        max(static_cast<int>(first - pass_start) - kStartUnits, 0),
                        static_cast<int>(item_end - pass_start) - kStartUnits,
                        item_end - pass_start == request.pass_units};
    if (first < end && (item.first_step < item.end_step || item.ends_pass)) work(item);
  }
}

}  // namespace lkv::cuda::indexer
