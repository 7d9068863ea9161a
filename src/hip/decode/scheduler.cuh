// Each block works out its own work items from the lengths, so a call needs no planning kernel.
#pragma once

#include "hip/decode/arguments.hpp"
#include "hip/wave.cuh"

namespace lkv::hip {

// Blocks go to the dies in turn, and each die has an L2 of its own. This numbers them die by die, so that a CTA group,
// whose numbers are neighbours, shares an L2.
__device__ __forceinline__ int block_in_die_order(uint32_t blocks) {
  constexpr uint32_t kDies = 8;
  const uint32_t block = block_index();
  const uint32_t die = block % kDies;
  return static_cast<int>(die * (blocks / kDies) + min(die, blocks % kDies) + block / kDies);
}

// The sum of the values of this lane and those below it.
__device__ __forceinline__ int64_t sum_through_lane(int64_t value) {
#pragma unroll
  for (int step = 1; step < Wave::kLanes; step *= 2) {
    const int64_t below = Wave::shuffle(value, max(Wave::lane() - step, 0));
    if (Wave::lane() >= step) value += below;
  }
  return value;
}

// It lies in LDS, where it takes no registers from the main loop. All threads of the block call its functions.
class BlockSchedule {
 public:
  // It has no rows once the block's range is done.
  [[nodiscard]] __device__ const WorkItem& item() const { return scheduler_.item; }
  [[nodiscard]] __device__ int64_t partial_slot(const gpu::Call& call) const {
    return scheduler_.slot(call.problem, call.schedule);
  }

  // A prefix sum over the jobs' costs finds the one in which the block's stream-K range starts.
  __device__ __forceinline__ void start(const gpu::Call& call) {
    const Problem& problem = call.problem;
    const Schedule& schedule = call.schedule;
    const int each = ceil_div(schedule.jobs, kBlockThreads);
    const int first = thread_index() * each;
    const int end = min(first + each, schedule.jobs);

    // Counting down leaves the thread's first job at hand, which is its only one in all but large batches.
    Job job;
    int64_t cost = 0;
    LKV_KEEP_ROLLED
    for (int index = end - 1; index >= first; --index) {
      job = schedule.job(problem, index);
      cost += schedule.cost(problem, index, job);
    }
    int64_t origin = sum_through_lane(cost) - cost;
    if (Wave::lane() == Wave::kLanes - 1) wave_costs_[Wave::index()] = origin + cost;
    if (thread_index() == 0) scheduler_.item.rows = tasks_.count = 0;
    sync_block();

    int64_t total_cost = 0;
#pragma unroll
    for (int wave = 0; wave < kBlockWaves; ++wave) {
      if (wave == Wave::index()) origin += total_cost;
      total_cost += wave_costs_[wave];
    }
    const TileScheduler range = TileScheduler::of_block(schedule, block_in_die_order(schedule.blocks()), total_cost,
                                                        schedule.range_cost(total_cost));
    if (origin <= range.begin() && range.begin() < origin + cost) {
      int index = first;
      LKV_KEEP_ROLLED
      while (origin + schedule.cost(problem, index, job) <= range.begin() && index + 1 < end) {
        origin += schedule.cost(problem, index, job);
        job = schedule.job(problem, ++index);
      }
      scheduler_ = range;
      scheduler_.start(problem, schedule, index, job, origin);
    }
    sync_block();
  }

  // Comes after a barrier with all who read the work item.
  __device__ __forceinline__ void advance(const gpu::Call& call) {
    if (thread_index() == 0) {
      tasks_.note(call.problem, call.schedule, scheduler_);
      if (scheduler_.item.last) {
        scheduler_.item.rows = 0;
      } else {
        scheduler_.advance(call.problem, call.schedule);
      }
    }
    sync_block();
  }

  // Tells the combine kernel's block of the same number what to merge.
  __device__ void hand_over(CombineTasks* tasks) const {
    constexpr int kWords = sizeof(CombineTasks) / sizeof(uint32_t);
    if (thread_index() >= kWords) return;
    reinterpret_cast<uint32_t*>(tasks + block_index())[thread_index()] =
        reinterpret_cast<const uint32_t*>(&tasks_)[thread_index()];
  }

 private:
  TileScheduler scheduler_;
  CombineTasks tasks_;
  int64_t wave_costs_[kBlockWaves];
};

}  // namespace lkv::hip
