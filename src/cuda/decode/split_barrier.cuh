// Split-KV's combine runs inside the decode kernel. The blocks that share a pass wait for each other at a barrier in
// global memory.
#pragma once

#include "core/schedule/combine_tasks.hpp"
#include "cuda/decode/common.cuh"
#include "cuda/decode/pipeline.cuh"
#include "cuda/ptx/global.cuh"

namespace lkv::cuda {

// A block's combine tasks, which the tile scheduler's thread records.
struct CombineQueue : CombineTasks {
  uint64_t known;
  uint64_t moving[2];

  // `merging_warps` do a combine task together.
  __device__ void prepare(int merging_warps) {
    count = 0;
    ptx::mbarrier_init(ptx::shared_address(&known), 1);
    for (uint64_t& barrier : moving) expect_warps(barrier, merging_warps);
  }

  [[nodiscard]] __device__ int wait_for_count() {
    wait(known, 0);
    return uniform(count);
  }

  // By all who do the combine task. Named barriers would serve too, but racecheck reports hazards across those here.
  __device__ void move_inward(const Call& call, int which, int thread) {
    signal(moving[which]);
    wait(moving[which], 0);
    if (thread == 0) of[which].move_inward(call.problem, call.schedule);
    signal(moving[which]);
    wait(moving[which], 1);
  }
};

// The barrier is a counter. Nothing guarantees that they are all resident at once, so a block waits only
// so long, then leaves its slice undone and says so. The last to leave resets the counter, and merges the whole pass if
// any slice is undone.
class SplitBarrier {
 public:
  // Only thread 0 uses the counter. Adding the thread's number hides that the address is uniform. Otherwise ptxas would
  // pool the warp's atomics, and wait for their result at once.
  __device__ SplitBarrier(const Call& call, const CombineTask& task, uint32_t thread)
      : counter_(call.counters + (static_cast<uint32_t>(task.split.opener) * kCounterStride + thread)), task_(task) {}

  // Comes after a barrier with the threads that wrote the block's partial results.
  __device__ void arrive() const {
    if (!task_.alone()) ptx::add_release(counter_, task_.slices * kArrival);
  }

  // Gives up once it has waited about as long as merging the whole pass would take, after the others should have
  // finished.
  [[nodiscard]] __device__ bool wait_for_all(const Problem& problem, int32_t lead) const {
    constexpr uint32_t kTilePolls = 16;  // in the time that a tile of bf16 takes on an H100
    const uint32_t count = task_.split.count;
    const uint32_t lag = kTilePolls * lead + (problem.batch_invariant ? task_.item.job.tiles() / 4 : 0);
    LKV_KEEP_ROLLED
    for (uint32_t polls = 16 + 4 * count + lag; polls > 0; --polls) {
      if (ptx::load_acquire(counter_) % kDeparture == count) return true;
    }
    return false;
  }

  // Returns the counter as it was.
  [[nodiscard]] __device__ uint32_t leave(bool does_its_slice) const {
    return atomicAdd(counter_, task_.slices * kDeparture + (does_its_slice ? 0 : kUndone));
  }

  // Returns whether this block must merge every slice.
  [[nodiscard]] __device__ bool close(uint32_t before, bool did_its_slice) const {
    if (before % kUndone / kDeparture != static_cast<uint32_t>(task_.split.count - task_.slices)) return false;
    *counter_ = 0;
    if (before < kUndone && did_its_slice) return false;
    ptx::fence_acq_rel();
    return true;
  }

 private:
  static constexpr uint32_t kArrival = 1;
  static constexpr uint32_t kDeparture = 1U << 10;
  static constexpr uint32_t kUndone = 1U << 20;

  uint32_t* counter_;
  const CombineTask& task_;
};

// Threads threads do one combine task, and the inner passes that follow it. Once they have their first addresses they
// all call announce(), in which thread 0 must arrive at the split barrier, unless it has before.
template <int Threads, class Announce>
__device__ __forceinline__ void run_combine_task(const Call& call, PartialLayout layout, CombineQueue& combines,
                                                 int which, int thread, uint32_t barrier, Announce announce) {
  const CombineTask& task = combines.of[which];
  const SplitBarrier split_barrier(call, task, pinned(thread));
  const bool is_poller = thread == 0 && !task.alone();
  uint32_t before = 0;
  bool all_there = false;
  LKV_KEEP_ROLLED
  for (bool opening = true;; opening = false) {
    const int first = opening ? task.split.index : 0;
    const int end = opening ? first + task.slices : task.split.count;
    gpu::combine_slices<Warp, Threads>(call, layout, task.item, task.split, first, end, thread, [&] {
      if (!opening) return true;
      announce(split_barrier);
      all_there =
          !ptx::barrier_any(barrier, Threads, is_poller && !split_barrier.wait_for_all(call.problem, combines.lead));
      if (is_poller) before = split_barrier.leave(all_there);
      return all_there;
    });
    const bool more = uniform(task.inner_passes) != 0;
    if (ptx::barrier_any(barrier, Threads, opening && is_poller && split_barrier.close(before, all_there))) continue;
    if (!more) return;
    combines.move_inward(call, which, thread);
  }
}

// The Threads threads that wrote the block's partial results call this after its last work item.
template <int Threads>
__device__ __forceinline__ void combine_splits(const Call& call, PartialLayout layout, CombineQueue& combines,
                                               int thread, uint32_t barrier) {
  const int count = combines.wait_for_count();
  if (count == 0) return;
  ptx::barrier_sync(barrier, Threads);
  LKV_KEEP_ROLLED
  for (int i = 0; i < count && thread == 0; ++i) SplitBarrier(call, combines.of[i], 0).arrive();
  LKV_KEEP_ROLLED
  for (int i = 0; i < count; ++i)
    run_combine_task<Threads>(call, layout, combines, i, thread, barrier, [](const SplitBarrier&) {});
}

}  // namespace lkv::cuda
