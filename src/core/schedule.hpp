// How a GPU's blocks divide a decode call among themselves, from the lengths that they find.
//
// A job is a request, or one query token of a sparse call. Its tokens come in tiles, and its query rows (tokens times
// heads) in blocks. The GPU's blocks form teams, whose members take different row blocks over the same tiles at the
// same time, so that memory is read once. A job with more row blocks than a team has members takes several passes.
// Every pass's tiles lie on one line, and each team takes an equal stretch of it. In a large batch a gap comes before
// each pass, so that a team that has many passes to start gets fewer tiles.
#pragma once

#include <bit>
#include <cstdint>

#include "core/portable.hpp"
#include "core/problem.hpp"

namespace lkv {

constexpr int kTileTokens = 64;
constexpr int kMaxTeamSize = 8;
constexpr int kMaxInvariantPieces = 32;

// What a further piece costs a block, in tiles.
constexpr int kPieceCost = 3;

// Up to this many jobs have no gaps between them. A plain call pads them instead.
constexpr int kMaxPaddedJobs = 32;

// Divides numbers below 2^31 by one that is known ahead.
class Divider {
 public:
  Divider() = default;
  explicit Divider(int32_t divisor) {
    if (divisor <= 1) return;
    shift_ += std::bit_width(static_cast<uint32_t>(divisor - 1));
    multiplier_ = static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << shift_, divisor));
  }

  [[nodiscard]] LKV_SHARED int32_t operator()(int32_t value) const {
    return static_cast<int32_t>(uint64_t{static_cast<uint32_t>(value)} * multiplier_ >> shift_);
  }

 private:
  uint32_t multiplier_ = 1U << 31;
  uint32_t shift_ = 31;
};

struct Job {
  int64_t first_entry = 0;  // of the page table, or of the sparse slots
  int32_t request = 0;
  int32_t length = 0;  // 0 where not valid
  QuerySpan queries;
  bool valid = true;

  [[nodiscard]] LKV_SHARED int32_t tiles() const {
    return static_cast<int32_t>(ceil_div<uint32_t>(length, kTileTokens));
  }
};

// Some of a job's query rows.
struct RowRange {
  int32_t first = 0;
  int32_t end = 0;
};

// All that is fixed by the call's shapes.
struct Schedule {
  int32_t jobs = 0;
  int32_t block_rows = 0;
  int32_t team_size = 1;
  int32_t teams = 1;
  int32_t resident = 1;  // the most blocks that any shape gets
  int32_t gap = 0;
  // A batch-invariant call may need more partial results than a workspace should hold. It then takes several launches.
  // Each has the passes whose first row block, counted through the batch, lies in this range. Otherwise it is empty.
  int32_t first_row_block = 0;
  int32_t end_row_block = 0;
  Divider by_pass_rows;
  Divider by_team_size;
  Divider by_teams;
  Divider by_q_len;

  Schedule() = default;
  Schedule(const Problem& problem, int32_t rows_a_block, int32_t resident_blocks)
      : jobs(problem.sparse ? problem.q_tokens : problem.batch), block_rows(rows_a_block), resident(resident_blocks) {
    const int64_t mean_rows = int64_t{problem.heads} * ceil_div(problem.q_tokens, larger(jobs, 1));
    const int64_t row_blocks = larger<int64_t>(ceil_div<int64_t>(mean_rows, block_rows), 1);
    const int64_t passes = ceil_div<int64_t>(row_blocks, smaller(kMaxTeamSize, resident_blocks));
    team_size = static_cast<int32_t>(ceil_div(row_blocks, passes));
    teams = resident_blocks / team_size;
    if (jobs > kMaxPaddedJobs && !problem.batch_invariant) gap = kPieceCost;
    by_pass_rows = Divider(block_rows * team_size);
    by_team_size = Divider(team_size);
    by_teams = Divider(teams);
    by_q_len = Divider(problem.q_len);
  }

  [[nodiscard]] LKV_SHARED int32_t blocks() const { return teams * team_size; }

  [[nodiscard]] LKV_SHARED Job sparse_job(const Problem& problem, int32_t index) const {
    const int32_t request = by_q_len(index);
    const int32_t token = index - request * problem.q_len;
    const int64_t first = request * problem.map.table_stride + token * problem.map.token_stride;
    return {first, request, static_cast<int32_t>(problem.map.entries), {token, 1, true}, true};
  }

  [[nodiscard]] LKV_SHARED Job job(const Problem& problem, int32_t index) const {
    if (problem.sparse) return sparse_job(problem, index);
    const QuerySpan queries = problem.queries_of(index);
    const TokenSpan tokens = problem.tokens_of(index);
    bool valid = tokens.valid && queries.valid;
    if (problem.visible) {
      LKV_KEEP_ROLLED
      for (int32_t i = 0; i < queries.count; ++i) valid &= problem.seen_by(index, queries, i, tokens.length) >= 0;
    }
    return {tokens.first_entry, index, valid ? tokens.length : 0, queries, valid};
  }

  [[nodiscard]] LKV_SHARED int32_t passes(int32_t rows) const {
    return by_pass_rows(rows + block_rows * team_size - 1);
  }

  // An upper bound on a job's first row block, counted through the batch. Ragged jobs may each end in a partial block.
  [[nodiscard]] LKV_SHARED int32_t row_blocks_before(const Problem& problem, int32_t index, int32_t token) const {
    if (problem.qo_indptr) return token * problem.heads / block_rows + index;
    return index * ceil_div(problem.heads * (problem.sparse ? 1 : problem.q_len), block_rows);
  }

  // The rows of a job that this launch attends. They start with a pass.
  [[nodiscard]] LKV_SHARED RowRange rows_of(const Problem& problem, int32_t index, const Job& job) const {
    const int32_t rows = job.queries.count * problem.heads;
    if (end_row_block == 0) [[likely]]
      return {0, rows};
    const int32_t before = row_blocks_before(problem, index, job.queries.first_token);
    const auto rows_before = [&](int32_t block) {
      const int32_t passes = by_team_size(clamped(block - before, 0, INT32_MAX / 2 / block_rows + 1) + team_size - 1);
      return smaller(passes * team_size * block_rows, rows);
    };
    return {rows_before(first_row_block), rows_before(end_row_block)};
  }

  // A job without tokens takes no place on the line: its rows are filled in apart.
  [[nodiscard]] LKV_SHARED int32_t pass_cost(const Job& job) const { return job.length > 0 ? gap + job.tiles() : 0; }
  [[nodiscard]] LKV_SHARED int64_t cost(const Problem& problem, int32_t index, const Job& job) const {
    const RowRange rows = rows_of(problem, index, job);
    return int64_t{pass_cost(job)} * passes(rows.end - rows.first);
  }

  // How much of a line of this length each team takes.
  [[nodiscard]] LKV_SHARED int32_t short_share(int32_t line) const { return larger(by_teams(line + teams - 1), 1); }
  [[nodiscard]] LKV_SHARED int64_t share(int64_t line) const {
    return line > kMaxLength ? ceil_div<int64_t>(line, teams) : short_share(static_cast<int32_t>(line));
  }
};

// Of the longest job that the call's shapes allow.
LKV_SHARED int64_t most_tiles(const Problem& problem) {
  const int64_t entry_tokens = problem.sparse ? 1 : problem.cache.page_size;
  return ceil_div<int64_t>(smaller(problem.map.entries, kMaxLength) * entry_tokens, kTileTokens);
}

// Under batch invariance, where a pass is cut depends on its own length alone.
LKV_SHARED int32_t invariant_piece_tiles(int32_t tiles) {
  return larger(ceil_div(tiles, kMaxInvariantPieces), tiles <= 64 ? 4 : 8);
}

// What one block does without a break: some tiles of a job, for one block of its rows.
struct Piece {
  Job job;
  int64_t origin = 0;  // where the pass's first tile lies on the line
  int32_t job_index = 0;
  int32_t first_row = 0;
  int32_t rows = 0;  // 0: there is no piece
  int32_t first_tile = 0;
  int32_t end_tile = 0;
  bool last = false;  // the block's stretch ends here

  [[nodiscard]] LKV_SHARED bool whole() const { return first_tile == 0 && end_tile == job.tiles(); }
};

// A block has two slots for partial results: for the pass that it continues, and for the one that it opens. Those that
// continue one pass are neighbours.
LKV_SHARED int32_t block_slot(const Schedule& schedule, int32_t team, int32_t member, const Piece& piece) {
  return member * schedule.teams + team + (piece.first_tile == 0 ? schedule.resident : 0);
}

// The pieces that are merged into one result. Piece i leaves its partial result in slot(i) of the workspace.
struct Split {
  int64_t first_slot = 0;
  int32_t first_offset = 0;
  int32_t count = 1;
  int32_t index = 0;
  int32_t opener = 0;  // the block with the first piece

  [[nodiscard]] LKV_SHARED int64_t slot(int32_t i) const { return first_slot + i + (i == 0 ? first_offset : 0); }
};

// Room for the pieces of the longest request that the call's shapes allow.
LKV_SHARED int32_t invariant_slots_a_block(const Problem& problem) {
  return static_cast<int32_t>(smaller<int64_t>((most_tiles(problem) + 3) / 4, kMaxInvariantPieces));
}

// Of a launch.
LKV_SHARED int64_t partial_slots(const Problem& problem, const Schedule& schedule) {
  if (!problem.batch_invariant) return int64_t{2} * schedule.resident;
  const int64_t blocks = schedule.end_row_block == 0
                             ? schedule.row_blocks_before(problem, schedule.jobs, problem.q_tokens)
                             : schedule.end_row_block - schedule.first_row_block + schedule.team_size - 1;
  return blocks * invariant_slots_a_block(problem);
}

// Calls launch(its schedule) for each of the launches that a call takes if none may have more than `most_slots`.
template <class Launch>
void for_each_launch(const Problem& problem, Schedule schedule, int64_t most_slots, const Launch& launch) {
  if (partial_slots(problem, schedule) <= most_slots) return launch(schedule);
  const int64_t blocks = schedule.row_blocks_before(problem, schedule.jobs, problem.q_tokens);
  // A pass that starts in the range may end past it.
  const int64_t most_blocks = most_slots / invariant_slots_a_block(problem) - (schedule.team_size - 1);
  const int64_t step = ceil_div(blocks, ceil_div(blocks, most_blocks));
  for (int64_t first = 0; first < blocks; first += step) {
    schedule.first_row_block = static_cast<int32_t>(first);
    schedule.end_row_block = static_cast<int32_t>(first + step);
    launch(schedule);
  }
}

LKV_SHARED Split invariant_split(const Problem& problem, const Schedule& schedule, const Piece& piece) {
  const int32_t size = invariant_piece_tiles(piece.job.tiles());
  const int64_t block = schedule.row_blocks_before(problem, piece.job_index, piece.job.queries.first_token) +
                        piece.first_row / schedule.block_rows - schedule.first_row_block;
  return {block * invariant_slots_a_block(problem), 0, ceil_div(piece.job.tiles(), size), piece.first_tile / size};
}

// One block's way through its team's stretch of the line.
struct Walk {
  Piece piece;
  int64_t share = 0;
  int64_t end = 0;
  int32_t team = 0;
  int32_t member = 0;

  LKV_SHARED static Walk of_block(const Schedule& schedule, int32_t block, int64_t line, int64_t share) {
    Walk walk;
    walk.team = schedule.by_team_size(block);
    walk.member = block - walk.team * schedule.team_size;
    walk.share = share;
    walk.end = smaller(walk.begin() + walk.share, line);
    return walk;
  }

  [[nodiscard]] LKV_SHARED int64_t begin() const { return team * share; }

  // `job` starts at `origin` on the line, and holds begin().
  LKV_SHARED void start(const Problem& problem, const Schedule& schedule, int32_t index, const Job& job,
                        int64_t origin) {
    const int32_t pass_cost = schedule.pass_cost(job);
    const int64_t pass = begin() - origin < pass_cost ? 0 : (begin() - origin) / pass_cost;
    piece.job = job;
    piece.job_index = index;
    piece.origin = origin + pass * pass_cost + schedule.gap;
    piece.first_row = schedule.rows_of(problem, index, job).first +
                      static_cast<int32_t>(pass * schedule.team_size + member) * schedule.block_rows;
    seek(problem, schedule, larger(static_cast<int32_t>(begin() - piece.origin), 0));
  }

  LKV_SHARED void advance(const Problem& problem, const Schedule& schedule) { seek(problem, schedule, piece.end_tile); }

  [[nodiscard]] LKV_SHARED Split split(const Problem& problem, const Schedule& schedule) const {
    const auto first_team = static_cast<int32_t>(piece.origin / share);
    Split result;
    if (problem.batch_invariant) {
      result = invariant_split(problem, schedule, piece);
    } else {
      const auto last_team = static_cast<int32_t>((piece.origin + piece.job.tiles() - 1) / share);
      result = {member * schedule.teams + first_team, schedule.resident, last_team - first_team + 1, team - first_team};
    }
    result.opener = first_team * schedule.team_size + member;
    return result;
  }

  // Where the piece's own partial result goes. It is split().slot(split().index), without the divisions.
  [[nodiscard]] LKV_SHARED int64_t slot(const Problem& problem, const Schedule& schedule) const {
    if (!problem.batch_invariant) return block_slot(schedule, team, member, piece);
    const Split pieces = invariant_split(problem, schedule, piece);
    return pieces.slot(pieces.index);
  }

 private:
  // Moves to the first piece that starts at or after this tile of the current pass.
  LKV_SHARED void seek(const Problem& problem, const Schedule& schedule, int32_t tile) {
    for (;; tile = 0) {
      const int32_t tiles = piece.job.tiles();
      const int32_t rows = piece.job.queries.count * problem.heads;
      const auto reach = static_cast<int32_t>(smaller<int64_t>(end - piece.origin, tiles));
      piece.first_tile = tile;
      piece.end_tile = reach;
      if (problem.batch_invariant) {
        const int32_t size = invariant_piece_tiles(tiles);
        piece.first_tile = ceil_div(tile, size) * size;
        piece.end_tile = smaller(piece.first_tile + size, tiles);
      }
      piece.rows = smaller(rows - piece.first_row, schedule.block_rows);
      piece.last = piece.origin + (piece.end_tile + schedule.gap) >= end;
      if (piece.first_tile < reach && piece.rows > 0) return;

      piece.rows = 0;
      piece.origin += schedule.pass_cost(piece.job);
      if (piece.origin >= end) return;
      piece.first_row += schedule.team_size * schedule.block_rows;
      if (tiles == 0 ||
          piece.first_row - member * schedule.block_rows >= schedule.rows_of(problem, piece.job_index, piece.job).end) {
        if (++piece.job_index >= schedule.jobs) return;
        piece.job = schedule.job(problem, piece.job_index);
        const RowRange range = schedule.rows_of(problem, piece.job_index, piece.job);
        piece.first_row = range.first + member * schedule.block_rows;
        if (range.first == range.end) piece.job.length = 0;
      }
    }
  }
};

}  // namespace lkv
