// Each block works out its own part of the schedule, so a call needs no planning kernel.
#pragma once

#include "cuda/decode/call.hpp"
#include "cuda/decode/meeting.cuh"
#include "cuda/decode/ring.cuh"
#include "cuda/ptx/control.cuh"

namespace lkv::cuda {

constexpr uint32_t kPlanBarrier = 15;

// A piece, and all that its warps need to know of the schedule.
struct alignas(16) Assignment {
  Piece piece;
  int64_t slot = 0;      // of its partial result
  bool new_rows = true;  // not those of the piece before
};

// One warp walks the schedule ahead of the others, and queues what it finds. The queue ends with a piece that is the
// last, or has no rows.
template <int Warps>
struct Plan {
  static constexpr int kDepth = 4;

  Assignment queue[kDepth];
  Walk walk;
  int64_t line;
  uint32_t touched[Warps];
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
    duties.prepare();
  }
};

// A kernel's arguments come through a cache that starts cold, where every line missed costs hundreds of clocks. All
// warps call this before they wait for the previous kernel, when time is free.
template <int Warps, class Arguments>
__device__ __forceinline__ void touch_arguments(const Arguments& arguments, Plan<Warps>& plan) {
  constexpr int kLineWords = 16;
  constexpr int kWords = sizeof(Arguments) / 4;
  const auto* words = reinterpret_cast<const uint32_t*>(&arguments);
  // Loads at a fixed and at a varying place go through different caches.
  uint32_t folded = words[smaller(static_cast<int>(threadIdx.x / 32) * kLineWords, kWords - 1)] ^ words[kWords - 1];
#pragma unroll
  for (int i = 0; i < kWords; i += kLineWords) folded ^= words[i];
  if (lane_index() == 0) plan.touched[threadIdx.x / 32] = folded;
}

// The sum over a warp of numbers below 2^53, in the time of one step.
__device__ __forceinline__ int64_t warp_sum(int64_t value) {
  constexpr int kLowBits = 26;
  const uint32_t low = __reduce_add_sync(kAllLanes, static_cast<uint32_t>(value) & ((1U << kLowBits) - 1));
  const uint32_t high = __reduce_add_sync(kAllLanes, static_cast<uint32_t>(value >> kLowBits));
  return (int64_t{high} << kLowBits) + low;
}

// The sum of the values of this lane and those below it.
template <class Integer>
__device__ __forceinline__ Integer sum_through_lane(Integer value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const Integer below = __shfl_up_sync(kAllLanes, value, step);
    if (lane_index() >= step) value += below;
  }
  return value;
}

// One thread ends the planning, with or without a piece in the queue.
template <int Warps>
__device__ __forceinline__ void publish(Plan<Warps>& plan, int64_t line) {
  plan.line = line;
  ptx::mbarrier_arrive(ptx::shared_address(&plan.queued[0]));
}

template <int Planners, int Warps>
__device__ __forceinline__ void plan_any_call(const Call& call, Plan<Warps>& plan, uint32_t barrier) {
  const Problem& problem = call.problem;
  const Schedule& schedule = call.schedule;
  const int warp = warp_index();
  const int lane = lane_index();
  const int each = ceil_div(schedule.jobs, Planners * 32);
  const int first = static_cast<int>(threadIdx.x) * each;
  const int end = smaller(first + each, schedule.jobs);
  ptx::wait_for_previous_kernel();

  // Counting down leaves the thread's first job at hand, which is the only one in all but large batches.
  Job job;
  int64_t cost = 0;
  LKV_KEEP_ROLLED
  for (int index = end - 1; index >= first; --index) {
    job = schedule.job(problem, index);
    cost += schedule.cost(problem, job);
  }
  const int64_t through = sum_through_lane(cost);
  if (lane == 31) plan.warp_costs[warp] = through;
  ptx::barrier_sync(barrier, Planners * 32);

  const int64_t other = lane < Planners ? plan.warp_costs[lane] : 0;
  const int64_t line = warp_sum(other);
  Walk walk = Walk::of_block(schedule, static_cast<int>(blockIdx.x), line);
  int64_t origin = warp_sum(lane < warp ? other : 0) + through - cost;
  const bool owner = origin <= walk.begin() && walk.begin() < origin + cost;
  if (owner) {
    int index = first;
    while (origin + schedule.cost(problem, job) <= walk.begin() && index + 1 < end) {
      origin += schedule.cost(problem, job);
      job = schedule.job(problem, ++index);
    }
    walk.start(problem, schedule, index, job, origin);
    plan.queue[0] = {walk.piece, walk.slot(problem, schedule)};
  }
  if (owner || (threadIdx.x == 0 && walk.begin() >= line)) publish(plan, line);
}

// A second piece costs a block as much as two more tiles. So where a share up to that much larger leaves enough teams,
// each lane's job is padded to whole shares, and no block gets two.
__device__ __forceinline__ bool pad_to_shares(const Schedule& schedule, int& share, int& cost, int& line) {
  LKV_KEEP_ROLLED
  for (int size = share; size <= share + 2; ++size) {
    const auto shares = ceil_div<uint32_t>(cost, size);
    const auto teams = static_cast<int>(__reduce_add_sync(kAllLanes, shares));
    if (teams > schedule.teams) continue;
    share = size;
    cost = static_cast<int>(shares) * size;
    line = teams * size;
    return true;
  }
  return false;
}

// The same for a plain call with a job or none for each thread. Every instruction after the wait delays the whole call.
template <int Planners, int Warps>
__device__ __forceinline__ void plan_plain_call(const Call& call, Plan<Warps>& plan, uint32_t barrier) {
  const Problem& problem = call.problem;
  const Schedule& schedule = call.schedule;
  const int warp = warp_index();
  const int lane = lane_index();
  const auto index = static_cast<int>(threadIdx.x);
  const Walk place = Walk::of_block(schedule, static_cast<int>(blockIdx.x), 0);
  const int first_row = place.member * schedule.block_rows;
  const int rows = smaller(problem.q_len * problem.heads - first_row, schedule.block_rows);
  const int planners = larger(ceil_div(schedule.jobs, 32), 1);
  ptx::wait_for_previous_kernel();
  if (warp >= planners) return;

  const TokenSpan tokens = problem.tokens_of<false>(smaller(index, schedule.jobs - 1));
  Job job{tokens.first_entry, index, index < schedule.jobs ? tokens.length : 0, {0, problem.q_len}};
  int line = static_cast<int>(__reduce_add_sync(kAllLanes, job.tiles()));
  if (lane == 0) plan.warp_costs[warp] = line;
  int origin = 0;
  int cost = job.tiles();
  if (planners > 1) {
    ptx::barrier_sync(barrier, planners * 32);
    const int other = lane < planners ? static_cast<int>(plan.warp_costs[lane]) : 0;
    line = static_cast<int>(__reduce_add_sync(kAllLanes, other));
    origin = static_cast<int>(__reduce_add_sync(kAllLanes, lane < warp ? other : 0));
  }
  int share = schedule.short_share(line);
  const bool padded = planners == 1 && share > 1 && pad_to_shares(schedule, share, cost, line);
  origin += sum_through_lane(cost) - cost;
  job.length = static_cast<int>(kept(job.length));  // or ptxas spills it, though registers are free

  const int begin = place.team * share;
  const int reach = smaller(begin + share, line) - origin;
  const bool owner = static_cast<uint32_t>(begin - origin) < static_cast<uint32_t>(job.tiles());
  if (owner) {
    const int end_tile = smaller(reach, job.tiles());
    const Piece piece{job, origin, index, first_row, rows, begin - origin, end_tile, reach <= cost};
    plan.queue[0] = {piece, block_slot(static_cast<int>(blockIdx.x), piece)};
  }
  if (owner || (index == 0 && begin >= line)) publish(plan, padded ? share * schedule.teams : line);
}

// The block's first `Planners` warps call this once the plan is prepared. It waits for the stream's previous kernel,
// then queues the block's first piece.
template <int Planners, int Warps>
__device__ __forceinline__ void plan_first_piece(const Call& call, Plan<Warps>& plan, uint32_t barrier) {
  if (call.plain && call.schedule.jobs <= Planners * 32) {
    plan_plain_call<Planners>(call, plan, barrier);
  } else {
    plan_any_call<Planners>(call, plan, barrier);
  }
}

// The same by all threads, barrier included.
template <int Warps>
__device__ __forceinline__ void find_first_piece(const Call& call, Plan<Warps>& plan) {
  touch_arguments(call, plan);
  __syncthreads();
  plan_first_piece<Warps>(call, plan, kPlanBarrier);
}

// Notes the merge that the walk's piece brings. Returns whether another piece follows.
template <int Warps>
__device__ __forceinline__ bool note_duty(const Call& call, Plan<Warps>& plan) {
  const Piece& piece = plan.walk.piece;
  if (piece.rows > 0 && !piece.whole() && !call.problem.batch_invariant) {
    plan.duties.add(piece, plan.walk.split(call.problem, call.schedule));
  }
  if (piece.rows > 0 && !piece.last) return true;
  ptx::mbarrier_arrive(ptx::shared_address(&plan.duties.known));
  return false;
}

// One thread walks on with these two: once the first piece is queued, and once the place at `cursor` is finished with.
// Each returns whether another piece follows.
template <int Warps>
__device__ __forceinline__ bool begin_walk(const Call& call, Plan<Warps>& plan) {
  plan.walk = Walk::of_block(call.schedule, static_cast<int>(blockIdx.x), plan.line);
  plan.walk.piece = plan.queue[0].piece;
  return note_duty(call, plan);
}

template <int Warps>
__device__ __forceinline__ bool queue_next_piece(const Call& call, Plan<Warps>& plan,
                                                 const Cursor<Plan<Warps>::kDepth>& cursor) {
  plan.walk.advance(call.problem, call.schedule);
  plan.queue[cursor.index] = {plan.walk.piece, plan.walk.slot(call.problem, call.schedule),
                              plan.walk.piece.first_tile == 0};
  ptx::mbarrier_arrive(ptx::shared_address(&plan.queued[cursor.index]));
  return note_duty(call, plan);
}

// For a warp that does nothing but walk.
template <int Warps>
__device__ __forceinline__ void queue_pieces(const Call& call, Plan<Warps>& plan) {
  if (lane_index() == 0) {
    wait(plan.queued[0], 0);
    bool more = begin_walk(call, plan);
    for (Cursor<Plan<Warps>::kDepth> cursor{1}; more; cursor.step()) {
      wait(plan.finished[cursor.index], cursor.lap ^ 1);
      more = queue_next_piece(call, plan, cursor);
    }
  }
  __syncwarp();
}

// A whole warp calls work(assignment) for each of the block's pieces.
template <int Warps, class Work>
__device__ __forceinline__ void for_each_piece(Plan<Warps>& plan, Work work) {
  for (Cursor<Plan<Warps>::kDepth> cursor;; cursor.step()) {
    wait(plan.queued[cursor.index], cursor.lap);
    const Assignment& assignment = plan.queue[cursor.index];
    if (uniform(assignment.piece.rows) <= 0) break;
    work(assignment);
    if (uniform(assignment.piece.last) != 0) break;
    arrive(plan.finished[cursor.index]);
  }
}

}  // namespace lkv::cuda
