// Turns a block's stream-K range into work items, one after another. What asks for jobs takes a Schedule or a
// TrimmedSchedule.
#pragma once

#include <cstdint>

#include "core/schedule/schedule.hpp"

namespace lkv {

struct EveryJob {
  LKV_SHARED int32_t operator()(int32_t index) const { return index; }
};

struct TileScheduler {
  WorkItem item;
  int64_t range_cost = 0;
  int64_t end = 0;
  int32_t cta_group = 0;
  int32_t member = 0;

  LKV_SHARED static TileScheduler of_block(const Schedule& schedule, int32_t block, int64_t total_cost,
                                           int64_t range_cost) {
    TileScheduler scheduler;
    scheduler.cta_group = schedule.by_group_size(block);
    scheduler.member = block - scheduler.cta_group * schedule.group_size;
    scheduler.range_cost = range_cost;
    scheduler.end = min(scheduler.begin() + scheduler.range_cost, total_cost);
    return scheduler;
  }

  [[nodiscard]] LKV_SHARED int64_t begin() const { return cta_group * range_cost; }

  // `job` starts at position `origin`, and contains begin().
  LKV_SHARED void start(const Problem& problem, const auto& schedule, int32_t index, const Job& job, int64_t origin) {
    int32_t row = schedule.rows_of(problem, index, job).first;
    LKV_KEEP_ROLLED
    for (;;) {
      item.tiles = schedule.pass_tiles(job, row);
      const int32_t cost = schedule.pass_cost(item.tiles);
      if (begin() - origin < cost) break;
      const int64_t passes = schedule.has_equal_passes(job) ? (begin() - origin) / cost : 1;
      origin += passes * cost;
      row += static_cast<int32_t>(passes) * schedule.pass_rows();
    }
    item.job = job;
    item.job_index = index;
    item.origin = origin + schedule.gap;
    item.first_row = row + member * schedule.block_rows;
    seek(problem, schedule, max(static_cast<int32_t>(begin() - item.origin), 0), EveryJob());
  }

  // skip_empty(index) gives the first job from that one on that may have tiles.
  template <class SkipEmpty = EveryJob>
  LKV_SHARED void advance(const Problem& problem, const auto& schedule, SkipEmpty skip_empty = {}) {
    seek(problem, schedule, item.end_tile, skip_empty);
  }

  [[nodiscard]] LKV_SHARED Split split(const Problem& problem, const Schedule& schedule) const {
    const auto first_group = static_cast<int32_t>(item.origin / range_cost);
    Split result;
    if (problem.batch_invariant) {
      result = invariant_split(problem, schedule, item);
    } else {
      const auto last_group = static_cast<int32_t>((item.origin + item.tiles - 1) / range_cost);
      result = {member * schedule.cta_groups + first_group, schedule.resident, last_group - first_group + 1,
                cta_group - first_group};
    }
    result.opener = first_group * schedule.group_size + member;
    return result;
  }

  // Where the work item's own partial result goes. It is split().slot(split().index), without the divisions.
  [[nodiscard]] LKV_SHARED int32_t slot(const Problem& problem, const Schedule& schedule) const {
    if (!problem.batch_invariant) return block_slot(schedule, cta_group, member, item);
    const Split items = invariant_split(problem, schedule, item);
    return static_cast<int32_t>(items.slot(items.index));
  }

 private:
  // Moves to the first work item that starts at or after this tile of the current pass.
  LKV_SHARED void seek(const Problem& problem, const auto& schedule, int32_t tile, auto skip_empty) {
    for (;; tile = 0) {
      const int32_t tiles = item.tiles;
      const int32_t rows = item.job.queries.count * problem.heads;
      const auto reach = static_cast<int32_t>(min<int64_t>(end - item.origin, tiles));
      item.first_tile = tile;
      item.end_tile = reach;
      if (problem.batch_invariant) {
        const int32_t size = invariant_split_tiles(tiles);
        item.first_tile = ceil_div(tile, size) * size;
        item.end_tile = min(item.first_tile + size, tiles);
      }
      item.rows = min(rows - item.first_row, schedule.block_rows);
      item.last = item.origin + (item.end_tile + schedule.gap) >= end;
      if (item.first_tile < reach && item.rows > 0) return;

      item.rows = 0;
      item.origin += schedule.pass_cost(tiles);
      if (item.origin >= end) return;
      item.first_row += schedule.pass_rows();
      if (tiles == 0 ||
          item.first_row - member * schedule.block_rows >= schedule.rows_of(problem, item.job_index, item.job).end) {
        item.job_index = tiles == 0 ? skip_empty(item.job_index + 1) : item.job_index + 1;
        if (item.job_index >= schedule.jobs) return;
        item.job = schedule.job(problem, item.job_index);
        const RowRange range = schedule.rows_of(problem, item.job_index, item.job);
        item.first_row = range.first + member * schedule.block_rows;
        if (range.first == range.end) item.job.length = 0;
      }
      item.tiles = schedule.pass_tiles(item.job, item.first_row - member * schedule.block_rows);
    }
  }
};

}  // namespace lkv
