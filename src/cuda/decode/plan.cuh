// Each block works out its own part of the schedule, so a call needs no planning kernel.
#pragma once

#include "cuda/decode/call.hpp"
#include "cuda/decode/merge.cuh"
#include "cuda/decode/ring.cuh"

namespace lkv::cuda {

// A piece, and all that its warps need to know of the schedule.
struct Assignment {
  Piece piece;
  int64_t slot = 0;  // of its partial result
};

// One warp walks the schedule ahead of the others, and queues what it finds. The queue ends with a piece that is the
// last, or has no rows.
template <int Warps>
struct Plan {
  static constexpr int kDepth = 4;

  Assignment queue[kDepth];
  Walk walk;
  Duties duties;
  int64_t warp_costs[Warps];
  uint64_t queued[kDepth];
  uint64_t finished[kDepth];

  // By one thread. `followers` warps will call for_each_piece.
  __device__ void prepare(int followers) {
    for (int i = 0; i < kDepth; ++i) {
      ptx::mbarrier_init(ptx::shared_address(&queued[i]), 1);
      ptx::mbarrier_init(ptx::shared_address(&finished[i]), followers);
    }
    queue[0].piece.rows = 0;
    duties.clear();
  }
};

// The sum over a warp of numbers below 2^53, in the time of one step.
__device__ __forceinline__ int64_t warp_sum(int64_t value) {
  constexpr int kLowBits = 26;
  const uint32_t low = __reduce_add_sync(kAllLanes, static_cast<uint32_t>(value) & ((1U << kLowBits) - 1));
  const uint32_t high = __reduce_add_sync(kAllLanes, static_cast<uint32_t>(value >> kLowBits));
  return (int64_t{high} << kLowBits) + low;
}

// Finds the block's first piece. All threads call it, and it ends in a barrier.
template <int Warps>
__device__ __forceinline__ void find_first_piece(const Call& call, Plan<Warps>& plan) {
  const Problem& problem = call.problem;
  const Schedule& schedule = call.schedule;
  const int warp = warp_index();
  const int lane = lane_index();
  const int each = ceil_div(schedule.jobs, Warps * 32);
  const int first = static_cast<int>(threadIdx.x) * each;
  const int end = smaller(first + each, schedule.jobs);

  // Counting down leaves the thread's first job at hand, which is the only one in all but huge batches.
  Job job;
  int64_t cost = 0;
  LKV_KEEP_ROLLED
  for (int index = end - 1; index >= first; --index) {
    job = schedule.job(problem, index);
    cost += schedule.cost(problem, job);
  }
  const int64_t warp_cost = warp_sum(cost);
  if (lane == 0) plan.warp_costs[warp] = warp_cost;
  __syncthreads();

  if (warp_cost > 0) {
    const int64_t other = lane < Warps ? plan.warp_costs[lane] : 0;
    int64_t through = cost;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const int64_t below = __shfl_up_sync(kAllLanes, through, step);
      if (lane >= step) through += below;
    }
    Walk walk = Walk::of_block(schedule, static_cast<int>(blockIdx.x), warp_sum(other));
    int64_t origin = warp_sum(lane < warp ? other : 0) + through - cost;
    if (origin <= walk.begin() && walk.begin() < origin + cost) {
      int index = first;
      while (origin + schedule.cost(problem, job) <= walk.begin() && index + 1 < end) {
        origin += schedule.cost(problem, job);
        job = schedule.job(problem, ++index);
      }
      walk.start(problem, schedule, index, job, origin);
      plan.queue[0] = {walk.piece, walk.slot(problem, schedule)};
      plan.walk = walk;
    }
  }
  __syncthreads();
}

// Lets the followers take the walk's piece, and notes the merge that it brings. Returns whether another piece follows.
template <int Warps>
__device__ __forceinline__ bool announce_piece(const Call& call, Plan<Warps>& plan,
                                               const Cursor<Plan<Warps>::kDepth>& cursor) {
  const Piece& piece = plan.walk.piece;
  if (piece.rows > 0 && !piece.whole() && !call.problem.batch_invariant) {
    plan.duties.add(piece, plan.walk.split(call.problem, call.schedule));
  }
  ptx::mbarrier_arrive(ptx::shared_address(&plan.queued[cursor.index]));
  return piece.rows > 0 && !piece.last;
}

// Puts the next piece in the queue at `cursor`, to be announced.
template <int Warps>
__device__ __forceinline__ void queue_next_piece(const Call& call, Plan<Warps>& plan,
                                                 const Cursor<Plan<Warps>::kDepth>& cursor) {
  plan.walk.advance(call.problem, call.schedule);
  wait(plan.finished[cursor.index], cursor.lap ^ 1);
  plan.queue[cursor.index] = {plan.walk.piece, plan.walk.slot(call.problem, call.schedule)};
}

// A warp that does nothing but walk calls this after find_first_piece.
template <int Warps>
__device__ __forceinline__ void queue_pieces(const Call& call, Plan<Warps>& plan) {
  if (lane_index() == 0 && plan.queue[0].piece.rows > 0) {
    Cursor<Plan<Warps>::kDepth> cursor;
    while (announce_piece(call, plan, cursor)) {
      cursor.step();
      queue_next_piece(call, plan, cursor);
    }
  }
  __syncwarp();
}

// A whole warp calls work(assignment) for each of the block's pieces.
template <int Warps, class Work>
__device__ __forceinline__ void for_each_piece(Plan<Warps>& plan, Work work) {
  Cursor<Plan<Warps>::kDepth> cursor;
  while (uniform(plan.queue[cursor.index].piece.rows) > 0) {
    work(plan.queue[cursor.index]);
    // The first piece was taken without a wait, but the duties that it brings come after it.
    wait(plan.queued[cursor.index], cursor.lap);
    if (uniform(plan.queue[cursor.index].piece.last) != 0) break;
    arrive(plan.finished[cursor.index]);
    cursor.step();
    wait(plan.queued[cursor.index], cursor.lap);
  }
}

}  // namespace lkv::cuda
