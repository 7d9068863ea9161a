// The schedule of a plain call, which is what most decode steps are: every job takes one pass with the same blocks, and
// all sums fit 32 bits. Its first work item is found in few instructions, and it can be padded so that blocks need no
// second work item. A TileScheduler goes on from there.
#pragma once

#include <cstdint>

#include "core/schedule/schedule.hpp"

namespace lkv {

// Under qo_indptr it is only likely to be: the device must still see that no job has a second pass.
inline bool is_plain(const Problem& problem, const Schedule& schedule) {
  const bool has_one_pass = int64_t{problem.heads} * (problem.sparse ? 1 : problem.q_len) <= schedule.pass_rows();
  return has_one_pass && (!problem.qo_indptr || schedule.group_size == 1) && schedule.jobs > 0 &&
         schedule.end_row_block == 0 && most_tiles(problem) + 1 + kWorkItemCost < (INT32_MAX / 4) / schedule.jobs;
}

// A job's position, and how all positions are divided into ranges.
struct Placing {
  int32_t total_cost = 0;
  int32_t range_cost = 0;
  int32_t origin = 0;  // of its first tile
  int32_t cost = 0;    // from there to the next job's

  // Whether the CTA group's stream-K range starts in the job, or in the gap before it.
  [[nodiscard]] LKV_SHARED bool holds(const Schedule& schedule, const Job& job, int32_t cta_group) const {
    return static_cast<uint32_t>(cta_group * range_cost + schedule.gap - origin) <
           static_cast<uint32_t>(schedule.pass_cost(job.tiles()));
  }

  // Completes a CTA group's first work item, given the job in which its range starts. A range that lies within a gap
  // gets none.
  LKV_SHARED void cut(int32_t cta_group, WorkItem& item) const {
    const int32_t reach = min(cta_group * range_cost + range_cost, total_cost) - origin;
    item.origin = origin;
    item.first_tile = max(cta_group * range_cost - origin, 0);
    item.tiles = item.job.tiles();
    item.end_tile = min(reach, item.tiles);
    item.last = reach <= cost;
    if (reach <= 0) item.rows = 0;
  }
};

// Jobs of about one length are divided by count, not by tiles: each gets as many CTA groups, or each CTA group as many
// whole jobs. Some CTA groups may be left idle, but no block has a work item or a merge more than it must.
class EvenDivision {
 public:
  EvenDivision() = default;

  // `spare_groups` can idle at no loss, since the others alone keep memory busy.
  EvenDivision(const Problem& problem, const Schedule& schedule, int32_t spare_groups)
      : job_groups_(static_cast<int32_t>(
            max<int64_t>(min<int64_t>(schedule.cta_groups / max(schedule.jobs, 1), most_tiles(problem)), 1))),
        group_jobs_(max(ceil_div(schedule.jobs, schedule.cta_groups), 1)),
        needed_groups_(schedule.cta_groups - (schedule.jobs > kMaxPaddedJobs ? spare_groups : 0)),
        slack_(schedule.jobs > kMaxPaddedJobs ? kWorkItemCost : 0),
        gap_(group_jobs_ > 1 ? schedule.gap : 0),
        by_job_groups_(job_groups_) {}

  // The result may lie past the last job, for a group that is left idle.
  [[nodiscard]] LKV_SHARED int32_t first_job(int32_t cta_group) const {
    return by_job_groups_(cta_group) * group_jobs_;
  }

  // For jobs of `tiles` in all, of which the longest has `longest`. Returns whether they are even enough.
  LKV_SHARED bool place(int32_t jobs, int32_t tiles, int32_t longest, int32_t job, Placing& placing) const {
    const int32_t part = by_job_groups_(longest + job_groups_ - 1);
    const int32_t cost = part * job_groups_ + gap_;
    placing = {jobs * cost, (part + gap_) * group_jobs_, job * cost, cost};
    // A TileScheduler knows of no padding, so a CTA group's jobs must have none between them.
    const bool has_no_padding = group_jobs_ == 1 || jobs * longest == tiles;
    return tiles > 0 && has_no_padding && (part * group_jobs_ - slack_ - 1) * needed_groups_ < tiles;
  }

 private:
  int32_t job_groups_ = 1;
  int32_t group_jobs_ = 1;
  int32_t needed_groups_ = 1;
  int32_t slack_ = 0;
  int32_t gap_ = 0;
  Divider by_job_groups_;
};

// Pads each job to whole ranges, if slightly longer ranges make all jobs fit the groups. No block then has a second
// work item. sum(f) adds f(tiles) over all jobs.
template <class Sum>
LKV_SHARED void pad_to_ranges(const Schedule& schedule, Placing& placing, Sum sum) {
  if (placing.range_cost == 1 || schedule.jobs > kMaxPaddedJobs) return;
  LKV_KEEP_ROLLED
  for (int32_t size = placing.range_cost; size <= placing.range_cost + kWorkItemCost; ++size) {
    const auto ranges_of = [size](uint32_t tiles) { return static_cast<int32_t>(ceil_div<uint32_t>(tiles, size)); };
    const int32_t cta_groups = sum(ranges_of);
    if (cta_groups > schedule.cta_groups) continue;
    placing = {cta_groups * size, size, 0, ranges_of(placing.cost) * size};
    return;
  }
}

}  // namespace lkv
