// Each block works out its own part of the schedule, so a call needs no planning kernel.
#pragma once

#include "cuda/decode/call.hpp"
#include "cuda/decode/meeting.cuh"
#include "cuda/decode/ring.cuh"
#include "cuda/ptx/control.cuh"

namespace lkv::cuda {

constexpr uint32_t kOpeningBarrier = 13;
constexpr uint32_t kPreparedBarrier = 14;
constexpr uint32_t kPlanBarrier = 15;

constexpr int kPlanners = 8;  // warps, the block's first
static_assert(kMaxPaddedJobs == 32, "one planner pads its jobs, and knows of no gaps");

// A piece, and all that its warps need to know of the schedule.
struct alignas(16) Assignment {
  Piece piece;
  int64_t slot = 0;      // of its partial result
  bool new_rows = true;  // not those of the piece before
};

// Of one planner's jobs.
struct alignas(16) WarpTiles {
  int32_t sum;
  int32_t longest;
  int32_t cost;  // the sum, with the gaps
};

// One warp walks the schedule ahead of the others, and queues what it finds. The queue ends with a piece that is the
// last, or has no rows.
template <int Warps>
struct Plan {
  static constexpr int kDepth = 4;

  Assignment queue[kDepth];
  Walk walk;
  int64_t line;
  int64_t share;
  uint32_t touched[Warps];
  Duties duties;
  int64_t warp_costs[kPlanners];
  WarpTiles warp_tiles[kPlanners];
  uint64_t queued[kDepth];
  uint64_t finished[kDepth];

  // By one thread. `followers` warps will call for_each_piece, and `mergers` will do each duty.
  __device__ void prepare(int followers, int mergers) {
    for (int i = 0; i < kDepth; ++i) {
      ptx::mbarrier_init(ptx::shared_address(&queued[i]), 1);
      expect_warps(finished[i], followers);
    }
    queue[0].piece.rows = 0;
    duties.prepare(mergers);
  }
};

// A kernel's arguments come through a cache that starts cold, where every line missed costs hundreds of clocks. The
// warps that don't plan call this before they wait for the previous kernel, when time is free.
template <int Warps, class Arguments>
__device__ __forceinline__ void touch_arguments(const Arguments& arguments, Plan<Warps>& plan) {
  constexpr int kLineWords = 16;
  constexpr int kWords = sizeof(Arguments) / 4;
  const auto* words = reinterpret_cast<const uint32_t*>(&arguments);
  // Loads at a fixed and at a varying place go through different caches.
  uint32_t folded = words[smaller(static_cast<int>((Warps - 2 - threadIdx.x / 32) % 16) * kLineWords, kWords - 1)] ^
                    words[kWords - 1];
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
__device__ __forceinline__ void publish(Plan<Warps>& plan, int64_t line, int64_t share) {
  plan.line = line;
  plan.share = share;
  signal(plan.queued[0]);
}

// The job in which the block's stretch starts. Only the thread that has found it is to walk to the first piece.
struct Start {
  bool found = false;
  int32_t index = 0;
  Job job;
  int64_t origin = 0;
  int64_t line = 0;
  int64_t share = 0;
};

template <int Warps, class Prepared>
__device__ __forceinline__ Start plan_any_call(const Call& call, Plan<Warps>& plan, Prepared prepared) {
  const Problem& problem = call.problem;
  const Schedule& schedule = call.schedule;
  const int warp = warp_index();
  const int lane = lane_index();
  const int each = ceil_div(schedule.jobs, kPlanners * 32);
  const int first = static_cast<int>(threadIdx.x) * each;
  const int end = smaller(first + each, schedule.jobs);
  ptx::wait_for_previous_kernel();

  // Counting down leaves the thread's first job at hand, which is the only one in all but large batches.
  Job job;
  int64_t cost = 0;
  LKV_KEEP_ROLLED
  for (int index = end - 1; index >= first; --index) {
    job = schedule.job(problem, index);
    cost += schedule.cost(problem, index, job);
  }
  const int64_t through = sum_through_lane(cost);
  if (lane == 31) plan.warp_costs[warp] = through;
  prepared();
  ptx::barrier_sync_unaligned(kPlanBarrier, kPlanners * 32);

  const int64_t other = lane < kPlanners ? plan.warp_costs[lane] : 0;
  const int64_t line = warp_sum(other);
  const int64_t share = schedule.share(line);
  const int64_t begin = Walk::of_block(schedule, static_cast<int>(blockIdx.x), line, share).begin();
  int64_t origin = warp_sum(lane < warp ? other : 0) + through - cost;
  if (threadIdx.x == 0 && begin >= line) publish(plan, line, share);
  if (begin < origin || begin >= origin + cost) return {};
  int index = first;
  while (origin + schedule.cost(problem, index, job) <= begin && index + 1 < end) {
    origin += schedule.cost(problem, index, job);
    job = schedule.job(problem, ++index);
  }
  return {true, index, job, origin, line, share};
}

// The same for a plain call with a job or none for each thread. Every instruction here delays the whole call, so the
// lengths are asked for first, and the piece is queued without a walk unless batch invariance decides where it is cut.
template <int Warps, class Prepared>
__device__ __forceinline__ Start plan_plain_call(const Call& call, Plan<Warps>& plan, Prepared prepared) {
  const Problem& problem = call.problem;
  const Schedule& schedule = call.schedule;
  const auto index = static_cast<int>(threadIdx.x);
  ptx::wait_for_previous_kernel();
  const int length = call.row_lengths != nullptr && index < schedule.jobs ? call.row_lengths[index] : 0;

  const int warp = warp_index();
  const int lane = lane_index();
  const int planners = ceil_div<uint32_t>(schedule.jobs, 32);
  const Walk place = Walk::of_block(schedule, static_cast<int>(blockIdx.x), 0, 0);
  const int team = place.team;
  const int even_job = call.even.first_job(team);
  Piece piece{
      {index * problem.map.table_stride, index, 0, {0, problem.q_len}}, 0, index, place.member * schedule.block_rows};
  Job& job = piece.job;
  if (call.row_lengths == nullptr && index < schedule.jobs) {
    if (problem.sparse) {
      job = schedule.sparse_job(problem, index);
    } else {
      const TokenSpan tokens = problem.tokens_of<false>(index);
      job.first_entry = tokens.first_entry;
      job.length = tokens.length;
    }
  }
  piece.rows = smaller(job.queries.count * problem.heads - piece.first_row, schedule.block_rows);
  prepared();
  if (warp >= planners) return {};

  if (static_cast<uint32_t>(length) <= static_cast<uint32_t>(call.row_tokens)) job.length += length;
  int tiles = __reduce_add_sync(kAllLanes, job.tiles());
  int longest = __reduce_max_sync(kAllLanes, job.tiles());
  WarpTiles other = {};
  if (planners > 1) {
    const int cost = __reduce_add_sync(kAllLanes, schedule.pass_cost(job));
    if (lane == 0) plan.warp_tiles[warp] = {tiles, longest, cost};
    ptx::barrier_sync_unaligned(kPlanBarrier, planners * 32);
    if (lane < planners) other = plan.warp_tiles[lane];
    tiles = __reduce_add_sync(kAllLanes, other.sum);
    longest = __reduce_max_sync(kAllLanes, other.longest);
  }

  Placing placing;
  bool publishes = index == smaller(even_job, schedule.jobs - 1);
  if (problem.batch_invariant || !call.even.place(schedule.jobs, tiles, longest, index, placing)) {
    const int line = planners > 1 ? __reduce_add_sync(kAllLanes, other.cost) : tiles;
    placing = {line, schedule.short_share(line), 0, schedule.pass_cost(job)};
    if (!problem.batch_invariant)
      pad_to_shares(schedule, placing, [&](auto of) { return __reduce_add_sync(kAllLanes, of(job.tiles())); });
    placing.origin = __reduce_add_sync(kAllLanes, lane < warp ? other.cost : 0) + sum_through_lane(placing.cost) -
                     placing.cost + schedule.gap;
    publishes = placing.holds(schedule, job, team) || (index == 0 && team * placing.share >= placing.line);
  }
  if (!publishes) return {};
  if (placing.holds(schedule, job, team)) {
    if (problem.batch_invariant) return {true, index, job, placing.origin, placing.line, placing.share};
    placing.cut(team, piece);
    plan.queue[0] = {piece, block_slot(schedule, team, place.member, piece)};
  }
  publish(plan, placing.line, placing.share);
  return {};
}

// The block's first kPlanners warps wait for the stream's previous kernel, then queue the block's first piece. They
// all call prepared() before they first use the plan's barriers.
template <int Warps, class Prepared>
__device__ __forceinline__ void plan_first_piece(const Call& call, Plan<Warps>& plan, Prepared prepared) {
  const Start start = call.plain && call.schedule.jobs <= kPlanners * 32 ? plan_plain_call(call, plan, prepared)
                                                                         : plan_any_call(call, plan, prepared);
  if (start.found) {
    Walk walk = Walk::of_block(call.schedule, static_cast<int>(blockIdx.x), start.line, start.share);
    walk.start(call.problem, call.schedule, start.index, start.job, start.origin);
    plan.queue[0] = {walk.piece, walk.slot(call.problem, call.schedule)};
    publish(plan, start.line, start.share);
  }
  __syncwarp();
}

// Every thread calls this first. The first kPlanners warps wait for the stream's previous kernel and queue the block's
// first piece. Meanwhile one thread calls prepare(), which sets up the plan and all other barriers.
template <int Warps, class Prepare, class... More>
__device__ __forceinline__ void open_block(const Call& call, Plan<Warps>& plan, int warp, Prepare prepare,
                                           const More&... more_arguments) {
  constexpr int kPreparedThreads = 32 * (kPlanners + 1);
  ptx::launch_dependents();
  if (warp < kPlanners) {
    plan_first_piece(call, plan, [] { ptx::barrier_sync_unaligned(kPreparedBarrier, kPreparedThreads); });
    return;
  }
  if (warp == Warps - 1) {
    if (lane_index() == 0) prepare();
    __syncwarp();
    ptx::barrier_arrive(kPreparedBarrier, kPreparedThreads);
  } else {
    touch_arguments(call, plan);
    (touch_arguments(more_arguments, plan), ...);
  }
  ptx::barrier_sync_unaligned(kOpeningBarrier, 32 * (Warps - kPlanners));
}

// Notes the merge that the walk's piece brings. Returns whether another piece follows.
template <int Warps>
__device__ __forceinline__ bool note_duty(const Call& call, Plan<Warps>& plan) {
  const Piece& piece = plan.walk.piece;
  plan.duties.note(call.problem, call.schedule, plan.walk);
  if (piece.rows > 0 && !piece.last) return true;
  signal(plan.duties.known);
  return false;
}

// One thread walks on with these two: once the first piece is queued, and once the place at `cursor` is finished with.
// Each returns whether another piece follows.
template <int Warps>
__device__ __forceinline__ bool begin_walk(const Call& call, Plan<Warps>& plan) {
  plan.walk = Walk::of_block(call.schedule, static_cast<int>(blockIdx.x), plan.line, plan.share);
  plan.walk.piece = plan.queue[0].piece;
  return note_duty(call, plan);
}

template <int Warps>
__device__ __forceinline__ bool queue_next_piece(const Call& call, Plan<Warps>& plan,
                                                 const Cursor<Plan<Warps>::kDepth>& cursor) {
  plan.walk.advance(call.problem, call.schedule);
  plan.queue[cursor.index] = {plan.walk.piece, plan.walk.slot(call.problem, call.schedule),
                              plan.walk.piece.first_tile == 0};
  signal(plan.queued[cursor.index]);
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
  constexpr uint32_t kDepth = Plan<Warps>::kDepth;
  for (uint32_t count = 0;; ++count) {  // a Cursor would hold two registers
    wait(plan.queued[count % kDepth], count / kDepth % 2);
    const Assignment& assignment = plan.queue[count % kDepth];
    if (uniform(assignment.piece.rows) <= 0) break;
    work(assignment);
    if (uniform(assignment.piece.last) != 0) break;
    signal(plan.finished[count % kDepth]);
  }
}

}  // namespace lkv::cuda
