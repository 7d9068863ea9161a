// The schedule of a plain call, which is what most decode steps are: every job has the same query rows and takes one
// pass, and all sums fit 32 bits. Its first piece is found in few instructions, and it can be padded so that blocks
// need no second piece. A Walk goes on from there.
#pragma once

#include <cstdint>

#include "core/schedule.hpp"

namespace lkv {

inline bool is_plain(const Problem& problem, const Schedule& schedule) {
  const PageMap& map = problem.map;
  return !problem.visible && !problem.qo_indptr && !map.lengths.wide && !map.indptr.wide && schedule.jobs > 0 &&
         schedule.end_row_block == 0 && schedule.passes(problem.heads * (problem.sparse ? 1 : problem.q_len)) == 1 &&
         most_tiles(problem) + 1 + kPieceCost < (INT32_MAX / 4) / schedule.jobs;
}

// Where a job lies on the line, and how the line is divided.
struct Placing {
  int32_t line = 0;
  int32_t share = 0;
  int32_t origin = 0;  // of its first tile
  int32_t cost = 0;    // from there to the next job's

  // Whether the team's stretch starts in the job, or in the gap before it.
  [[nodiscard]] LKV_SHARED bool holds(const Schedule& schedule, const Job& job, int32_t team) const {
    return static_cast<uint32_t>(team * share + schedule.gap - origin) < static_cast<uint32_t>(schedule.pass_cost(job));
  }

  // Completes a team's first piece, whose job holds the start of its stretch. A stretch within a gap has none.
  LKV_SHARED void cut(int32_t team, Piece& piece) const {
    const int32_t reach = smaller(team * share + share, line) - origin;
    piece.origin = origin;
    piece.first_tile = larger(team * share - origin, 0);
    piece.end_tile = smaller(reach, piece.job.tiles());
    piece.last = reach <= cost;
    if (reach <= 0) piece.rows = 0;
  }
};

// Jobs of about one length are divided by their number: each gets as many teams, or each team as many whole jobs. Some
// teams may be left idle, but no block has a piece or a merge more than it must.
class EvenDivision {
 public:
  EvenDivision() = default;

  // `spare_teams` can idle at no loss, since the others alone keep memory busy.
  EvenDivision(const Problem& problem, const Schedule& schedule, int32_t spare_teams)
      : job_teams_(static_cast<int32_t>(
            larger<int64_t>(smaller<int64_t>(schedule.teams / larger(schedule.jobs, 1), most_tiles(problem)), 1))),
        team_jobs_(larger(ceil_div(schedule.jobs, schedule.teams), 1)),
        needed_teams_(schedule.teams - (schedule.jobs > kMaxPaddedJobs ? spare_teams : 0)),
        slack_(schedule.jobs > kMaxPaddedJobs ? kPieceCost : 0),
        gap_(team_jobs_ > 1 ? schedule.gap : 0),
        by_job_teams_(job_teams_) {}

  // It may lie past the last job.
  [[nodiscard]] LKV_SHARED int32_t first_job(int32_t team) const { return by_job_teams_(team) * team_jobs_; }

  // For jobs of `tiles` in all, of which the longest has `longest`. Returns whether they are even enough.
  LKV_SHARED bool place(int32_t jobs, int32_t tiles, int32_t longest, int32_t job, Placing& placing) const {
    const int32_t part = by_job_teams_(longest + job_teams_ - 1);
    const int32_t cost = part * job_teams_ + gap_;
    placing = {jobs * cost, (part + gap_) * team_jobs_, job * cost, cost};
    // A Walk knows of no padding, so a team's jobs must have none between them.
    const bool walkable = team_jobs_ == 1 || jobs * longest == tiles;
    return tiles > 0 && walkable && (part * team_jobs_ - slack_ - 1) * needed_teams_ < tiles;
  }

 private:
  int32_t job_teams_ = 1;
  int32_t team_jobs_ = 1;
  int32_t needed_teams_ = 1;
  int32_t slack_ = 0;
  int32_t gap_ = 0;
  Divider by_job_teams_;
};

// Where a slightly larger share leaves enough teams, pads a job to whole shares. sum(f) adds f(tiles) over all jobs.
template <class Sum>
LKV_SHARED void pad_to_shares(const Schedule& schedule, Placing& placing, Sum sum) {
  if (placing.share == 1 || schedule.jobs > kMaxPaddedJobs) return;
  LKV_KEEP_ROLLED
  for (int32_t size = placing.share; size <= placing.share + kPieceCost; ++size) {
    const auto shares_of = [size](uint32_t tiles) { return static_cast<int32_t>(ceil_div<uint32_t>(tiles, size)); };
    const int32_t teams = sum(shares_of);
    if (teams > schedule.teams) continue;
    placing = {teams * size, size, 0, shares_of(placing.cost) * size};
    return;
  }
}

}  // namespace lkv
