// The kernel's prologue and its tile scheduler. Each block works out its own work items, so a call needs no planning
// kernel.
#pragma once

#include <type_traits>

#include "cuda/decode/pipeline.cuh"
#include "cuda/decode/split_barrier.cuh"
#include "cuda/ptx/control.cuh"

namespace lkv::cuda {

constexpr uint32_t kOpeningBarrier = 13;
constexpr uint32_t kPreparedBarrier = 14;
constexpr uint32_t kScheduleBarrier = 15;

constexpr int kSchedulerWarps = 8;  // the block's first warps, which together find its first work item
static_assert(kMaxPaddedJobs == 32, "one warp pads the jobs, and knows of no gaps");

// A work item, and all that its warps need to know of the schedule.
struct alignas(16) QueuedItem {
  WorkItem item;
  int32_t slot = 0;      // of its partial result
  bool new_rows = true;  // not those of the work item before
  bool is_rehearsal = false;
};

// In a model, the weights push a kernel's code out of L2 between its calls, and a short call waits longer for its
// instructions than it takes to run them. So while the others wait for their rows, the last two blocks, if idle, bring
// the consumers' code back by running it on whatever their shared memory holds. One starts at the tiles, and one at the
// epilogue. Their results go to slots that nobody reads.
__device__ __forceinline__ void queue_rehearsal(const Schedule& schedule, const TileScheduler& place,
                                                QueuedItem& queued) {
  const uint32_t later_blocks = gridDim.x - 1 - blockIdx.x;
  if (later_blocks > 1) return;
  const WorkItem item{.job = {.length = 1, .queries = {0, 1}},
                      .rows = 1,
                      .end_tile = later_blocks == 0 ? 2 : 0,
                      .tiles = 3,
                      .last = true};
  queued = {item, block_slot(schedule, place.cta_group, place.member, item), false, true};
}

// Totals over the jobs of one of those warps.
struct alignas(16) WarpTiles {
  int32_t sum;
  int32_t longest;
  int32_t cost;         // the sum, with the gaps
  uint32_t busy_lanes;  // those with a job that has tiles. Any call of more than 32 jobs sets this, plain or not
};

// One warp runs the tile scheduler ahead of the others, and queues the work items. The queue ends with a work item that
// is the last, or has no rows.
template <int Warps>
struct WorkQueue {
  static constexpr int kDepth = 4;

  QueuedItem queue[kDepth];
  TileScheduler scheduler;
  int64_t total_cost;
  int64_t range_cost;
  uint8_t touched[Warps];
  CombineQueue combines;
  int64_t warp_costs[kSchedulerWarps];
  WarpTiles warp_tiles[kSchedulerWarps];
  uint64_t queued[kDepth];
  uint64_t finished[kDepth];

  // By one thread. `followers` warps will call for_each_work_item, and `mergers` will do each combine task.
  __device__ void prepare(int followers, int mergers) {
    for (int i = 0; i < kDepth; ++i) {
      ptx::mbarrier_init(ptx::shared_address(&queued[i]), 1);
      expect_warps(finished[i], followers);
    }
    queue[0].item.rows = 0;
    queue[0].is_rehearsal = false;
    combines.prepare(mergers);
  }
};

// A kernel's arguments come through a cache that starts cold, where every line missed costs hundreds of clocks. The
// warps that don't schedule load each line before the PDL wait, when time is free.
template <int Warps, class Arguments>
__device__ __forceinline__ void touch_arguments(const Arguments& arguments, WorkQueue<Warps>& work) {
  constexpr int kLineWords = 16;
  constexpr int kWords = sizeof(Arguments) / 4;
  const auto* words = reinterpret_cast<const uint32_t*>(&arguments);
  // Loads at a fixed and at a varying place go through different caches.
  uint32_t folded =
      words[min(static_cast<int>((Warps - 2 - threadIdx.x / 32) % 16) * kLineWords, kWords - 1)] ^ words[kWords - 1];
#pragma unroll
  for (int i = 0; i < kWords; i += kLineWords) folded ^= words[i];
  if (lane_index() == 0) work.touched[threadIdx.x / 32] = static_cast<uint8_t>(folded);
}

// The sum over a warp of numbers below 2^53, by two reductions that run side by side.
__device__ __forceinline__ int64_t warp_sum(int64_t value) {
  constexpr int kLowBits = 26;
  const uint32_t low = __reduce_add_sync(kAllLanes, static_cast<uint32_t>(value) & ((1U << kLowBits) - 1));
  const uint32_t high = __reduce_add_sync(kAllLanes, static_cast<uint32_t>(value >> kLowBits));
  return (int64_t{high} << kLowBits) + low;
}

// One thread ends the prologue's scheduling, with or without a work item in the queue.
template <int Warps>
__device__ __forceinline__ void publish(WorkQueue<Warps>& work, int64_t total_cost, int64_t range_cost) {
  work.total_cost = total_cost;
  work.range_cost = range_cost;
  signal(work.queued[0]);
}

// The job in which the block's stream-K range starts. The one thread that finds it goes on to queue the first work
// item.
struct Start {
  bool found = false;
  int32_t index = 0;
  Job job{};
  int64_t origin = 0;
  int64_t total_cost = 0;
  int64_t range_cost = 0;
  bool declined = false;  // the call isn't plain after all
};

LKV_SHARED bool takes_plain_path(const Call& call) { return call.plain && call.schedule.jobs <= kSchedulerWarps * 32; }

// A job's entry in call.row_lengths. Making one only starts the loads.
struct RowLength {
  uint32_t low = 0;
  uint32_t high = 0;

  RowLength() = default;
  __device__ RowLength(const Call& call, int index) {
    const int32_t* words = call.row_lengths + (static_cast<uint32_t>(index) << int{call.has_wide_lengths});
    low = words[0];
    if (call.has_wide_lengths) high = words[1];
  }

  // 0 where it is not valid.
  [[nodiscard]] __device__ int tokens(const Call& call) const {
    return high == 0 && low <= static_cast<uint32_t>(call.row_tokens) ? static_cast<int>(low) : 0;
  }
};

// A quick test, since it takes a hundred instructions to find a job.
__device__ __forceinline__ bool may_have_tokens(const Call& call, int index) {
  return call.row_lengths == nullptr || RowLength(call, index).low != 0;
}

// Each scheduler thread has this many neighbouring jobs.
__device__ __forceinline__ int jobs_a_thread(const Schedule& schedule) {
  return ceil_div<uint32_t>(schedule.jobs, kSchedulerWarps * 32);
}

// By the block's first `warps` warps, which have all of the jobs.
template <int Warps>
__device__ __forceinline__ Start schedule_any_call(const Call& call, const auto& schedule, WorkQueue<Warps>& work,
                                                   int warps) {
  const Problem& problem = call.problem;
  const int warp = warp_index();
  const int lane = lane_index();
  const int each = jobs_a_thread(schedule);
  const int first = static_cast<int>(threadIdx.x) * each;
  const int end = min(first + each, schedule.jobs);

  // Counting down leaves the thread's first job with tokens at hand, which is the only one in all but large batches.
  Job job;
  int index = first;
  int64_t cost = 0;
  LKV_KEEP_ROLLED
  for (int next = end - 1; next >= first; --next) {
    if (each > 1 && !may_have_tokens(call, next)) continue;
    index = next;
    job = schedule.job(problem, index);
    cost += schedule.cost(problem, index, job);
  }
  const int64_t through = sum_through_lane(cost);
  const uint32_t busy = __ballot_sync(kAllLanes, cost > 0);
  if (lane == 31) work.warp_costs[warp] = through;
  if (lane == 31 && !takes_plain_path(call)) work.warp_tiles[warp].busy_lanes = busy;
  ptx::barrier_sync_unaligned(kScheduleBarrier, warps * 32);

  const int64_t other = lane < warps ? work.warp_costs[lane] : 0;
  const int64_t total_cost = warp_sum(other);
  const int64_t range_cost = schedule.range_cost(total_cost);
  const int64_t begin = TileScheduler::of_block(schedule, static_cast<int>(blockIdx.x), total_cost, range_cost).begin();
  int64_t origin = warp_sum(lane < warp ? other : 0) + through - cost;
  if (threadIdx.x == 0 && begin >= total_cost) publish(work, total_cost, range_cost);
  if (begin < origin || begin >= origin + cost) return {};
  LKV_KEEP_ROLLED
  for (; index + 1 < end && origin + (cost = schedule.cost(problem, index, job)) <= begin; origin += cost) {
    job = schedule.job(problem, ++index);
  }
  return {true, index, job, origin, total_cost, range_cost};
}

// The calls that a kernel is compiled for. The code for other schedules lengthens a call even where it doesn't run, so
// the usual decode step is worth a kernel without it.
enum class Calls : uint8_t { kAny, kUsual };

// A kernel with a schedule of its own leaves the lengths to that. Otherwise a usual call has only simple ones.
template <Calls For, class AnySchedule>
constexpr bool kTakesAnyLengths = For == Calls::kAny || !std::is_same_v<AnySchedule, Schedule>;

template <class AnySchedule = Schedule>
bool is_usual(const Call& call) {
  const Problem& problem = call.problem;
  const bool has_simple_lengths =
      call.row_lengths != nullptr || (!problem.visible && !problem.map.lengths.wide && !problem.map.indptr.wide);
  return takes_plain_path(call) && (has_simple_lengths || kTakesAnyLengths<Calls::kUsual, AnySchedule>) &&
         !problem.qo_indptr && !problem.batch_invariant;
}

// All of a plain call's job but the length that row_lengths has, whose load is under way.
template <Calls For, class AnySchedule>
__device__ __forceinline__ void describe_job(const Call& call, const AnySchedule& schedule, Job& job, int index) {
  const Problem& problem = call.problem;
  if (kTakesAnyLengths<For, AnySchedule> && call.row_lengths == nullptr) {
    job = schedule.job(problem, index);
  } else if (problem.sparse) {
    job = schedule.sparse_job(problem, index);
    if (call.row_lengths != nullptr) job.length = 0;
  } else if (call.row_lengths == nullptr) {
    const TokenSpan tokens = problem.tokens_of<false>(index);
    job.first_entry = tokens.first_entry;
    job.length = tokens.length;
  } else if (For == Calls::kAny) {
    job.queries = problem.queries_of(index);
  }
}

// schedule_any_call for a plain call with a job or none for each thread. Every instruction here delays the whole call,
// so the lengths are asked for first, and the work item is queued without a TileScheduler unless batch invariance
// decides where it is cut.
template <Calls For, int Warps, class Prepared>
__device__ __forceinline__ Start schedule_plain_call(const Call& call, const auto& schedule, WorkQueue<Warps>& work,
                                                     Prepared prepared) {
  constexpr int kSeveralPasses = INT32_MAX;  // in place of a job's tiles
  const Problem& problem = call.problem;
  const auto index = static_cast<int>(threadIdx.x);
  if (call.has_lengths) ptx::pdl_wait();
  const auto length = call.row_lengths != nullptr && index < schedule.jobs ? RowLength(call, index) : RowLength();

  const int warp = warp_index();
  const int lane = lane_index();
  const int scheduler_warps = ceil_div<uint32_t>(schedule.jobs, 32);
  const TileScheduler place = TileScheduler::of_block(schedule, static_cast<int>(blockIdx.x), 0, 0);
  const int cta_group = place.cta_group;
  const int even_job = call.even.first_job(cta_group);
  WorkItem item{
      {index * problem.map.table_stride, index, 0, {0, problem.q_len}}, 0, index, place.member * schedule.block_rows};
  Job& job = item.job;
  if (index < schedule.jobs) describe_job<For>(call, schedule, job, index);
  const int rows = job.queries.count * problem.heads;
  item.rows = min(rows - item.first_row, schedule.block_rows);
  prepared();
  if (warp >= scheduler_warps) return {};

  job.length += length.tokens(call);
  if (For == Calls::kAny && !(job.queries.valid && rows > 0 && schedule.takes_job_of(rows))) job.length = 0;
  const bool has_several_passes = For == Calls::kAny && job.length > 0 && rows > schedule.pass_rows();
  int tiles = __reduce_add_sync(kAllLanes, job.tiles());
  int longest = __reduce_max_sync(kAllLanes, has_several_passes ? kSeveralPasses : job.tiles());
  WarpTiles other = {};
  if (scheduler_warps > 1) {
    const int cost = __reduce_add_sync(kAllLanes, schedule.pass_cost(job.tiles()));
    const uint32_t busy = __ballot_sync(kAllLanes, job.length > 0);
    if (lane == 0) work.warp_tiles[warp] = {tiles, longest, cost, busy};
    ptx::barrier_sync_unaligned(kScheduleBarrier, scheduler_warps * 32);
    if (lane < scheduler_warps) other = work.warp_tiles[lane];
    tiles = __reduce_add_sync(kAllLanes, other.sum);
    longest = __reduce_max_sync(kAllLanes, other.longest);
  }
  if (For == Calls::kAny && longest == kSeveralPasses) return {.declined = true};

  Placing placing;
  bool publishes = index == min(even_job, schedule.jobs - 1);
  if (problem.batch_invariant || !call.even.place(schedule.jobs, tiles, longest, index, placing)) {
    const int total_cost = scheduler_warps > 1 ? __reduce_add_sync(kAllLanes, other.cost) : tiles;
    placing = {total_cost, schedule.short_range_cost(total_cost), 0, schedule.pass_cost(job.tiles())};
    if (!problem.batch_invariant)
      pad_to_ranges(schedule, placing, [&](auto of) { return __reduce_add_sync(kAllLanes, of(job.tiles())); });
    placing.origin = __reduce_add_sync(kAllLanes, lane < warp ? other.cost : 0) + sum_through_lane(placing.cost) -
                     placing.cost + schedule.gap;
    publishes =
        placing.holds(schedule, job, cta_group) || (index == 0 && cta_group * placing.range_cost >= placing.total_cost);
  }
  if (!publishes) return {};
  if (placing.holds(schedule, job, cta_group)) {
    if (problem.batch_invariant) return {true, index, job, placing.origin, placing.total_cost, placing.range_cost};
    placing.cut(cta_group, item);
    work.queue[0] = {item, block_slot(schedule, cta_group, place.member, item)};
  } else if (call.rehearses) {
    queue_rehearsal(schedule, place, work.queue[0]);
  }
  publish(work, placing.total_cost, placing.range_cost);
  return {};
}

// The block's first kSchedulerWarps warps wait for the stream's previous kernel, then queue the block's first work
// item. They all call prepared() before they first use the queue's barriers.
template <Calls For, int Warps, class Prepared>
__device__ __forceinline__ void schedule_first_item(const Call& call, const auto& schedule, WorkQueue<Warps>& work,
                                                    Prepared prepared) {
  Start start{.declined = true};
  int warps = kSchedulerWarps;
  if (For == Calls::kUsual || takes_plain_path(call)) {
    start = schedule_plain_call<For>(call, schedule, work, prepared);
    warps = ceil_div<uint32_t>(schedule.jobs, 32);
  } else {
    prepared();
    ptx::pdl_wait();
  }
  if constexpr (For == Calls::kAny) {
    if (__any_sync(kAllLanes, start.declined)) start = schedule_any_call(call, schedule, work, warps);
    if (start.found) {
      TileScheduler scheduler =
          TileScheduler::of_block(schedule, static_cast<int>(blockIdx.x), start.total_cost, start.range_cost);
      scheduler.start(call.problem, schedule, start.index, start.job, start.origin);
      work.queue[0] = {scheduler.item, scheduler.slot(call.problem, schedule)};
      publish(work, start.total_cost, start.range_cost);
    }
  }
  __syncwarp();
  ptx::pdl_wait();
}

// Every thread calls this first. The first kSchedulerWarps warps wait for the stream's previous kernel and queue the
// block's first work item. Meanwhile one thread calls prepare(), which sets up the queue and all other barriers.
template <Calls For = Calls::kAny, int Warps, class Prepare, class... More>
__device__ __forceinline__ void prologue(const Call& call, const auto& schedule, WorkQueue<Warps>& work, int warp,
                                         Prepare prepare, const More&... more_arguments) {
  constexpr int kPreparedThreads = 32 * (kSchedulerWarps + 1);
  ptx::pdl_launch_dependents();
  if (warp < kSchedulerWarps) {
    schedule_first_item<For>(call, schedule, work,
                             [] { ptx::barrier_sync_unaligned(kPreparedBarrier, kPreparedThreads); });
    return;
  }
  if (warp == Warps - 1) {
    if (lane_index() == 0) prepare();
    __syncwarp();
    ptx::barrier_arrive(kPreparedBarrier, kPreparedThreads);
  } else {
    touch_arguments(call, work);
    (touch_arguments(more_arguments, work), ...);
  }
  ptx::barrier_sync_unaligned(kOpeningBarrier, 32 * (Warps - kSchedulerWarps));
}

template <Calls For = Calls::kAny, int Warps, class Prepare, class... More>
__device__ __forceinline__ void prologue(const Call& call, WorkQueue<Warps>& work, int warp, Prepare prepare,
                                         const More&... more_arguments) {
  prologue<For>(call, call.schedule, work, warp, prepare, more_arguments...);
}

// The first job from `index` on that may have tiles. One thread would take long to pass over empty jobs by itself.
template <int Warps>
__device__ __forceinline__ int skip_empty_jobs(const Call& call, const WorkQueue<Warps>& work, int index) {
  const Schedule& schedule = call.schedule;
  if (schedule.jobs <= 32) return index;
  const int each = jobs_a_thread(schedule);
  LKV_KEEP_ROLLED
  for (int thread = index / each; thread * each < schedule.jobs; thread = (thread | 31) + 1) {
    const uint32_t busy = work.warp_tiles[thread / 32].busy_lanes >> thread % 32;
    if (busy == 0) continue;
    const int first = (thread + __ffs(busy) - 1) * each;
    index = max(index, first);
    LKV_KEEP_ROLLED
    while (index + 1 < min(first + each, schedule.jobs) && !may_have_tokens(call, index)) ++index;
    return index;
  }
  return schedule.jobs;
}

// Records the combine task of the scheduler's work item, if it has one. Returns whether another work item follows.
template <int Warps>
__device__ __forceinline__ bool note_combine_task(const Call& call, WorkQueue<Warps>& work) {
  const WorkItem& item = work.scheduler.item;
  work.combines.note(call.problem, call.schedule, work.scheduler);
  if (item.rows > 0 && !item.last) return true;
  signal(work.combines.known);
  return false;
}

// One thread runs the tile scheduler with these two: the first once the first work item is queued, and the second
// whenever the queue's place at `cursor` is free. Each returns whether another work item follows.
template <int Warps>
__device__ __forceinline__ bool start_scheduler(const Call& call, WorkQueue<Warps>& work) {
  work.scheduler =
      TileScheduler::of_block(call.schedule, static_cast<int>(blockIdx.x), work.total_cost, work.range_cost);
  work.scheduler.item = work.queue[0].item;
  if (work.queue[0].is_rehearsal) work.scheduler.item.rows = 0;
  return note_combine_task(call, work);
}

template <int Warps>
__device__ __forceinline__ bool queue_next_item(const Call& call, const auto& schedule, WorkQueue<Warps>& work,
                                                const PipelineState<WorkQueue<Warps>::kDepth>& cursor) {
  work.scheduler.advance(call.problem, schedule, [&](int index) { return skip_empty_jobs(call, work, index); });
  work.queue[cursor.index] = {work.scheduler.item, work.scheduler.slot(call.problem, call.schedule),
                              work.scheduler.item.first_tile == 0};
  signal(work.queued[cursor.index]);
  return note_combine_task(call, work);
}

template <int Warps>
__device__ __forceinline__ bool queue_next_item(const Call& call, WorkQueue<Warps>& work,
                                                const PipelineState<WorkQueue<Warps>::kDepth>& cursor) {
  return queue_next_item(call, call.schedule, work, cursor);
}

// For a warp that does nothing else.
template <int Warps>
__device__ __forceinline__ void run_tile_scheduler(const Call& call, const auto& schedule, WorkQueue<Warps>& work) {
  if (lane_index() == 0) {
    wait(work.queued[0], 0);
    bool more = start_scheduler(call, work);
    for (PipelineState<WorkQueue<Warps>::kDepth> cursor{1}; more; cursor.step()) {
      wait(work.finished[cursor.index], cursor.phase ^ 1);
      more = queue_next_item(call, schedule, work, cursor);
    }
  }
  __syncwarp();
}

// A whole warp calls process(queued item) for each of the block's work items.
template <int Warps, class Process>
__device__ __forceinline__ void for_each_work_item(WorkQueue<Warps>& work, Process process) {
  constexpr uint32_t kDepth = WorkQueue<Warps>::kDepth;
  for (uint32_t count = 0;; ++count) {  // a PipelineState would hold two registers
    wait(work.queued[count % kDepth], count / kDepth % 2);
    const QueuedItem& queued = work.queue[count % kDepth];
    if (uniform(queued.item.rows) <= 0) break;
    process(queued);
    if (uniform(queued.item.last) != 0) break;
    signal(work.finished[count % kDepth]);
  }
}

}  // namespace lkv::cuda
