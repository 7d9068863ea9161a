// Stream-K scheduling from the live lengths. Each warp works out its block's share for itself.
//
// A request's query tokens go in passes, and a pass goes over the keys in steps. All steps of all requests lie on one
// line, each as long as its cost, and the blocks take equal parts of it.
#pragma once

#include "cuda/index/lanes.cuh"
#include "cuda/index/traits.cuh"
#include "gpu/index/requests.cuh"

namespace lkv::cuda::indexer {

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
  int passes;
  int pass_units;  // one for starting the pass, and then its steps
  int unit_cost;

  __device__ RequestWork(const ScoreArguments& arguments, int request)
      : job(gpu::job_of(arguments.index.job.problem, request)),
        tokens(gpu::launched_tokens(arguments.index, job)),
        passes(arguments.by_pass_tokens(tokens.end - tokens.begin + arguments.pass_tokens - 1)),
        pass_units(1 + static_cast<int>(ceil_div<uint32_t>(job.length, T::kStepKeys))),
        unit_cost(max(min(tokens.end - tokens.begin, arguments.pass_tokens) * arguments.token_groups, +T::kReadCost)) {}

  [[nodiscard]] __device__ int64_t cost() const { return int64_t{passes} * pass_units * unit_cost; }

  // Under the causal rule later tokens see more, so the passes alternate between the first tokens and the last.
  [[nodiscard]] __device__ TokenRange tokens_of(int pass, int pass_tokens) const {
    const int begin = tokens.begin + (pass % 2 == 0 ? pass / 2 : passes - 1 - pass / 2) * pass_tokens;
    return {begin, min(begin + pass_tokens, tokens.end)};
  }
};

// A block's part of the line, counted from the start of the request in which it begins.
struct Share {
  int request;
  int64_t begin;
  int64_t end;
};

// The lanes divide the batch among them, and then the part in which the share begins, until that is one request.
template <class T>
__device__ __forceinline__ Share find_share(const ScoreArguments& arguments) {
  Share share{0, 0, 0};
  int requests = arguments.index.job.problem.batch;
  bool is_whole_batch = true;
  do {
    const int lane_requests = ceil_div(requests, 32);
    const int first = lane_index() * lane_requests;
    int64_t cost = 0;
    LKV_KEEP_ROLLED
    for (int i = first; i < min(first + lane_requests, requests); ++i) {
      cost += RequestWork<T>(arguments, share.request + i).cost();
    }
    const int64_t through = sum_through_lane(cost);
    if (is_whole_batch) {
      const auto total = static_cast<uint64_t>(__shfl_sync(kAllLanes, through, 31));
      const auto length = static_cast<int64_t>(ceil_div<uint64_t>(total, gridDim.x));
      share = {0, length * blockIdx.x, min<int64_t>(length * (blockIdx.x + 1), static_cast<int64_t>(total))};
      if (share.begin >= share.end) return {0, 0, 0};
      is_whole_batch = false;
    }
    const int owner = __popc(__ballot_sync(kAllLanes, through <= share.begin));
    const int64_t before = __shfl_sync(kAllLanes, through - cost, owner);
    share = {share.request + owner * lane_requests, share.begin - before, share.end - before};
    requests = min(lane_requests, requests - owner * lane_requests);
  } while (requests > 1);
  return share;
}

// Calls work(WorkItem) for each of the block's. A unit belongs to the block in whose share it starts.
template <class T, class Work>
__device__ __forceinline__ void for_each_item(const ScoreArguments& arguments, Work work) {
  LKV_KEEP_ROLLED
  for (Share share = find_share<T>(arguments); share.end > 0;) {
    const RequestWork<T> request(arguments, share.request);
    const auto unit_at = [&](int64_t place) { return ceil_div<uint64_t>(place, request.unit_cost); };
    const uint64_t unit = unit_at(share.begin);
    const uint64_t end = unit_at(min(share.end, request.cost()));
    const int pass = unit < static_cast<uint64_t>(request.pass_units) ? 0 : static_cast<int>(unit / request.pass_units);
    const uint64_t pass_start = static_cast<uint64_t>(pass) * request.pass_units;
    const uint64_t item_end = min(end, pass_start + request.pass_units);
    if (item_end * request.unit_cost < static_cast<uint64_t>(min(share.end, request.cost()))) {
      share.begin = static_cast<int64_t>(item_end) * request.unit_cost;
    } else {
      share = {share.request + 1, 0, share.end - request.cost()};
    }
    if (unit >= end) continue;
    const int end_step = uniform(static_cast<int>(item_end - pass_start) - 1);
    work(WorkItem{request.job, request.tokens_of(pass, arguments.pass_tokens),
                  uniform(max(static_cast<int>(unit - pass_start) - 1, 0)), end_step,
                  end_step == request.pass_units - 1});
  }
}

}  // namespace lkv::cuda::indexer
