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

// It lies in LDS, where it takes no registers from the main loop. All threads of the block call its functions.
class BlockSchedule {
 public:
  // It has no rows once the block's range is done.
  [[nodiscard]] __device__ const WorkItem& item() const { return scheduler_.item; }
  [[nodiscard]] __device__ int64_t partial_slot(const gpu::Call& call) const {
    return scheduler_.slot(call.problem, call.schedule);
  }

  // A work item is attended a cache at a time.
  [[nodiscard]] __device__ int cache() const { return uniform(cache_); }
  [[nodiscard]] __device__ const Stretch& stretch() const { return stretches_[cache()]; }
  [[nodiscard]] __device__ bool carries_out() const { return cache_ == 0 && !stretches_[1].empty(); }
  [[nodiscard]] __device__ bool carries_in() const { return cache_ == 1 && !stretches_[0].empty(); }

  // A prefix sum over the jobs' costs finds the one in which the block's stream-K range starts.
  __device__ __forceinline__ void start(const DecodeLaunch& launch) {
    const Problem& problem = launch.problem();
    const TrimmedSchedule& schedule = launch.schedule;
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
      find_stretches(launch);
    }
    sync_block();
  }

  // Comes after a barrier with all who read the work item.
  __device__ __forceinline__ void advance(const DecodeLaunch& launch) {
    if (thread_index() == 0 && carries_out()) {
      cache_ = 1;
    } else if (thread_index() == 0) {
      tasks_.note(launch.problem(), launch.schedule, scheduler_);
      if (scheduler_.item.last) {
        scheduler_.item.rows = 0;
      } else {
        scheduler_.advance(launch.problem(), launch.schedule);
        find_stretches(launch);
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
  __device__ __forceinline__ void find_stretches(const DecodeLaunch& launch) {
    if (item().rows <= 0) return;
    stretches_[0] = launch.schedule.first_stretch(launch.problem(), item());
    stretches_[1] = launch.schedule.second_stretch(item());
    cache_ = stretches_[0].empty() ? 1 : 0;
  }

  TileScheduler scheduler_;
  Stretch stretches_[2];
  int32_t cache_;
  CombineTasks tasks_;
  int64_t wave_costs_[kBlockWaves];
};

}  // namespace lkv::hip
