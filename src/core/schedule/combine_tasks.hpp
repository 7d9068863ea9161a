// Split-KV's combine step: which block merges what, once a GPU's blocks have written their partial results.
#pragma once

#include <cstdint>

#include "core/schedule/tile_scheduler.hpp"

namespace lkv {

// A block's part in the merge of one pass: a slice of the output for each of its work items, from split.index on.
struct CombineTask {
  WorkItem item;
  Split split;
  int32_t slices = 1;
  // How many more passes this task goes on to merge. If it is positive they follow this pass, and if negative they come
  // before it.
  int32_t inner_passes = 0;

  [[nodiscard]] LKV_SHARED bool alone() const { return slices == split.count; }

  // Becomes the merge of the next inner pass.
  LKV_SHARED void move_inward(const Problem& problem, const auto& schedule) {
    const int32_t step = inner_passes > 0 ? 1 : -1;
    const int32_t pass_rows = schedule.pass_rows();
    const int32_t member_row = item.first_row - schedule.by_pass_rows(item.first_row) * pass_rows;
    RowRange rows = schedule.rows_of(problem, item.job_index, item.job);
    item.first_row += step * pass_rows;
    LKV_KEEP_ROLLED
    while (item.first_row < rows.first || item.first_row >= rows.end ||
           item.job.tiles() <= invariant_split_tiles(item.job.tiles())) {
      item.job_index += step;
      item.job = schedule.job(problem, item.job_index);
      rows = schedule.rows_of(problem, item.job_index, item.job);
      const int32_t last_pass = schedule.by_pass_rows(max(rows.end - 1 - member_row, 0));
      item.first_row = member_row + (step > 0 ? rows.first : last_pass * pass_rows);
    }
    item.rows = min(rows.end - item.first_row, schedule.block_rows);
    item.first_tile = 0;
    split = invariant_split(problem, schedule, item);
    slices = split.count;
    inner_passes -= step;
  }
};

// A block shares at most two passes with others: its first and its last. Under batch invariance the inner passes,
// between those two, may be split as well. The block merges them by itself: its first task goes forward through half of
// them, and its second backward through the rest.
struct CombineTasks {
  static constexpr int32_t kMaxLead = 1 << 20;

  CombineTask of[2];
  int32_t count;
  int32_t lead;  // in tiles: how far ahead of the others the block may finish

  // Called for each work item in turn. One that is only a part of its pass adds to the tasks.
  LKV_SHARED void note(const Problem& problem, const Schedule& schedule, const TileScheduler& scheduler) {
    if (scheduler.item.rows <= 0) return;
    // SMs differ in speed by some percent, and a stream-K range may end in padding or past the last tile.
    const int64_t unused = scheduler.begin() + scheduler.range_cost - (scheduler.item.origin + scheduler.item.end_tile);
    lead = static_cast<int32_t>(min<int64_t>(max<int64_t>(unused, 0) + (scheduler.range_cost >> 4), kMaxLead));
    if (scheduler.item.whole()) return;
    if (count > 0 && of[count - 1].item.origin == scheduler.item.origin) {
      ++of[count - 1].slices;
      return;
    }
    int32_t inner_passes = 0;
    if (count == 2) {
      inner_passes = of[1].inner_passes;
      if (of[0].inner_passes + inner_passes == 0) {
        ++of[0].inner_passes;
      } else {
        --inner_passes;
      }
      --count;
    }
    // Field by field, since the whole would take more registers than the scheduler's warp has.
    CombineTask& task = of[count++];
    task.item = scheduler.item;
    task.slices = 1;
    task.inner_passes = inner_passes;
    task.split = scheduler.split(problem, schedule);
  }
};

}  // namespace lkv
