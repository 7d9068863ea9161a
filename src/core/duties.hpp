// Which block merges what, once a GPU's blocks have written their partial results.
#pragma once

#include <cstdint>

#include "core/schedule.hpp"

namespace lkv {

// A block's part in the merge of one pass: a slice of the output for each of its pieces, from split.index on.
struct Duty {
  Piece piece;
  Split split;
  int32_t slices = 1;
  int32_t inner_passes = 0;  // that follow as duties: so many after this pass, or minus so many before it

  [[nodiscard]] LKV_SHARED bool alone() const { return slices == split.count; }

  // Becomes the merge of the next inner pass.
  LKV_SHARED void move_inward(const Problem& problem, const Schedule& schedule) {
    const int32_t step = inner_passes > 0 ? 1 : -1;
    const int32_t pass_rows = schedule.block_rows * schedule.team_size;
    const int32_t member_row = piece.first_row - schedule.by_pass_rows(piece.first_row) * pass_rows;
    RowRange rows = schedule.rows_of(problem, piece.job_index, piece.job);
    piece.first_row += step * pass_rows;
    LKV_KEEP_ROLLED
    while (piece.first_row < rows.first || piece.first_row >= rows.end ||
           piece.job.tiles() <= invariant_piece_tiles(piece.job.tiles())) {
      piece.job_index += step;
      piece.job = schedule.job(problem, piece.job_index);
      rows = schedule.rows_of(problem, piece.job_index, piece.job);
      const int32_t last_pass = schedule.by_pass_rows(larger(rows.end - 1 - member_row, 0));
      piece.first_row = member_row + (step > 0 ? rows.first : last_pass * pass_rows);
    }
    piece.rows = smaller(rows.end - piece.first_row, schedule.block_rows);
    piece.first_tile = 0;
    split = invariant_split(problem, schedule, piece);
    slices = split.count;
    inner_passes -= step;
  }
};

// A block shares at most two passes with others: its first and its last. Under batch invariance the inner ones, between
// those, may be split too. It merges these alone, from both ends.
struct DutyList {
  static constexpr int32_t kMaxLead = 1 << 20;

  Duty of[2];
  int32_t count;
  int32_t lead;  // in tiles: how far ahead of the others the block may finish

  // Takes note of the walk's piece. It brings a duty if it is a part of a pass.
  LKV_SHARED void note(const Problem& problem, const Schedule& schedule, const Walk& walk) {
    if (walk.piece.rows <= 0) return;
    // SMs differ in speed by some percent, and a stretch may end in padding or past the line.
    const int64_t unused = walk.begin() + walk.share - (walk.piece.origin + walk.piece.end_tile);
    lead = static_cast<int32_t>(smaller<int64_t>(larger<int64_t>(unused, 0) + (walk.share >> 4), kMaxLead));
    if (walk.piece.whole()) return;
    if (count > 0 && of[count - 1].piece.origin == walk.piece.origin) {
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
    // Field by field, since the whole would take more registers than the warp that walks has.
    Duty& duty = of[count++];
    duty.piece = walk.piece;
    duty.slices = 1;
    duty.inner_passes = inner_passes;
    duty.split = walk.split(problem, schedule);
  }
};

}  // namespace lkv
