// Stream-K scheduling: how a GPU's blocks (CTAs) divide a decode call among themselves, from its lengths.
//
// A job is a request, or one query token of a sparse call. Its tokens come in tiles, and its query rows (tokens times
// heads) in row blocks. The CTAs of a group take different row blocks over the same tiles at the same time, so that
// memory is read once. A job with more row blocks than a group has members takes several passes over its tiles.
//
// The tiles of all passes are numbered one after another, and each group takes an equal range of those positions. A
// pass that crosses a range's end is split (split-KV), and its partial results are combined. In a large batch, a gap of
// unused positions comes before each pass, so that a group with many passes to start gets fewer tiles. The passes of a
// long causal query have only the tiles that their rows see.
#pragma once

#include <bit>
#include <cstdint>

#include "core/portable.hpp"
#include "core/problem.hpp"

namespace lkv {

constexpr int kTileTokens = 64;
constexpr int kMaxGroupSize = 8;
constexpr int kMaxInvariantSplits = 32;

// What a further work item costs a block, in tiles.
constexpr int kWorkItemCost = 3;

// A batch of up to this many passes has no gaps. A plain call pads its jobs to whole ranges instead.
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
  QuerySpan queries{};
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
  int32_t group_size = 1;
  int32_t cta_groups = 1;
  int32_t resident = 1;  // the most blocks that any shape gets
  int32_t gap = 0;
  // A batch-invariant call may need more partial results than a workspace should hold. It then takes several launches.
  // Each has the passes whose first row block, counted through the batch, lies in this range. With one launch, both are
  // 0.
  int32_t first_row_block = 0;
  int32_t end_row_block = 0;
  // A ragged call may take a launch for its short queries and another for the long ones. Each has the jobs whose query
  // rows number from least_rows to most_rows.
  int32_t least_rows = 0;
  int32_t most_rows = INT32_MAX;
  bool skips_hidden_tiles = false;
  Divider by_pass_rows;
  Divider by_group_size;
  Divider by_cta_groups;
  Divider by_q_len;
  Divider by_heads;

  Schedule() = default;
  Schedule(const Problem& problem, int32_t rows_a_block, int32_t resident_blocks)
      : jobs(problem.jobs()), block_rows(rows_a_block), resident(resident_blocks) {
    const int64_t mean_rows = int64_t{problem.heads} * min(ceil_div(problem.q_tokens, max(jobs, 1)), problem.q_len);
    const int64_t row_blocks = max<int64_t>(ceil_div<int64_t>(mean_rows, block_rows), 1);
    const int64_t passes = ceil_div<int64_t>(row_blocks, min(kMaxGroupSize, resident_blocks));
    group_size = static_cast<int32_t>(ceil_div(row_blocks, passes));
    cta_groups = resident_blocks / group_size;
    if (jobs * passes > kMaxPaddedJobs && !problem.batch_invariant) gap = kWorkItemCost;
    skips_hidden_tiles = problem.causal && !problem.visible && !problem.batch_invariant;
    by_pass_rows = Divider(pass_rows());
    by_group_size = Divider(group_size);
    by_cta_groups = Divider(cta_groups);
    by_q_len = Divider(problem.q_len);
    by_heads = Divider(problem.heads);
  }

  [[nodiscard]] LKV_SHARED int32_t blocks() const { return cta_groups * group_size; }

  // With all of its list, whatever its length says.
  [[nodiscard]] LKV_SHARED Job sparse_job(const Problem& problem, int32_t index) const {
    const int32_t request = by_q_len(index);
    const int32_t token = index - request * problem.q_len;
    const int64_t first = request * problem.map.table_stride + token * problem.map.token_stride;
    return {first, request, static_cast<int32_t>(problem.map.entries), {token, 1, true}, true};
  }

  [[nodiscard]] LKV_SHARED Job job(const Problem& problem, int32_t index) const {
    if (problem.sparse) {
      Job job = sparse_job(problem, index);
      const int32_t length = problem.seen_by(job.request, job.queries, 0, job.length);
      job.length = max(length, 0);
      job.valid = length >= 0;
      return job;
    }
    const QuerySpan queries = problem.queries_of(index);
    const TokenSpan tokens = problem.tokens_of(index);
    bool valid = tokens.valid && queries.valid;
    if (problem.visible) {
      LKV_KEEP_ROLLED
      for (int32_t i = 0; i < queries.count; ++i) valid &= problem.seen_by(index, queries, i, tokens.length) >= 0;
    }
    return {tokens.first_entry, index, valid ? tokens.length : 0, queries, valid};
  }

  [[nodiscard]] LKV_SHARED int32_t pass_rows() const { return block_rows * group_size; }
  [[nodiscard]] LKV_SHARED int32_t passes(int32_t rows) const { return by_pass_rows(rows + pass_rows() - 1); }

  // An upper bound on a job's first row block, counted through the batch. Ragged jobs may each end in a partial block.
  [[nodiscard]] LKV_SHARED int32_t row_blocks_before(const Problem& problem, int32_t index, int32_t token) const {
    if (problem.qo_indptr) return token * problem.heads / block_rows + index;
    return index * ceil_div(problem.heads * (problem.sparse ? 1 : problem.q_len), block_rows);
  }

  [[nodiscard]] LKV_SHARED bool takes_job_of(int32_t rows) const { return rows >= least_rows && rows <= most_rows; }

  // The rows of a job that this launch attends. They start with a pass.
  [[nodiscard]] LKV_SHARED RowRange rows_of(const Problem& problem, int32_t index, const Job& job) const {
    const int32_t rows = job.queries.count * problem.heads;
    if (end_row_block == 0) [[likely]]
      return {0, takes_job_of(rows) ? rows : 0};
    const int32_t before = row_blocks_before(problem, index, job.queries.first_token);
    const auto rows_before = [&](int32_t block) {
      const int32_t passes = by_group_size(clamp(block - before, 0, INT32_MAX / 2 / block_rows + 1) + group_size - 1);
      return min(passes * group_size * block_rows, rows);
    };
    return {rows_before(first_row_block), rows_before(end_row_block)};
  }

  [[nodiscard]] LKV_SHARED bool has_equal_passes(const Job& job) const {
    return job.queries.count <= kTileTokens || !skips_hidden_tiles || job.length == 0;
  }

  // Of the pass that starts at this row. One whose rows see nothing keeps a tile, so that they are written.
  [[nodiscard]] LKV_SHARED int32_t pass_tiles(const Job& job, int32_t first_row) const {
    if (has_equal_passes(job)) return job.tiles();
    const int32_t later_tokens = max(job.queries.count - 1 - by_heads(first_row + pass_rows() - 1), 0);
    return static_cast<int32_t>(ceil_div<uint32_t>(max(job.length - later_tokens, 1), kTileTokens));
  }

  // A job without tokens costs nothing here, since fill_idle_rows writes its rows.
  [[nodiscard]] LKV_SHARED int32_t pass_cost(int32_t tiles) const { return tiles > 0 ? gap + tiles : 0; }
  [[nodiscard]] LKV_SHARED int64_t cost(const Problem& problem, int32_t index, const Job& job) const {
    const RowRange rows = rows_of(problem, index, job);
    if (has_equal_passes(job)) return int64_t{pass_cost(job.tiles())} * passes(rows.end - rows.first);
    int64_t sum = 0;
    LKV_KEEP_ROLLED
    for (int32_t row = rows.first; row < rows.end; row += pass_rows()) sum += gap + pass_tiles(job, row);
    return sum;
  }

  // The length of each group's range. The first needs no 64-bit division.
  [[nodiscard]] LKV_SHARED int32_t short_range_cost(int32_t total_cost) const {
    return max(by_cta_groups(total_cost + cta_groups - 1), 1);
  }
  [[nodiscard]] LKV_SHARED int64_t range_cost(int64_t total_cost) const {
    return total_cost > kMaxLength ? ceil_div<int64_t>(total_cost, cta_groups)
                                   : short_range_cost(static_cast<int32_t>(total_cost));
  }
};

// The tiles of the longest job that the call's shapes allow.
LKV_SHARED int64_t most_tiles(const Problem& problem) {
  const int64_t entry_tokens = problem.sparse ? 1 : problem.cache.page_size;
  return ceil_div<int64_t>(min(problem.map.entries, kMaxLength) * entry_tokens, kTileTokens);
}

// Under batch invariance, where a pass is cut depends on its own length alone.
LKV_SHARED int32_t invariant_split_tiles(int32_t tiles) {
  return max(ceil_div(tiles, kMaxInvariantSplits), tiles <= 64 ? 4 : 8);
}

// What a block computes with one query and one accumulator: some tiles of a job, for one block of its rows.
struct WorkItem {
  Job job;
  int64_t origin = 0;  // the position of the pass's first tile
  int32_t job_index = 0;
  int32_t first_row = 0;
  int32_t rows = 0;  // 0: there is no work item
  int32_t first_tile = 0;
  int32_t end_tile = 0;
  int32_t tiles = 0;  // of its pass
  bool last = false;  // the block's stream-K range ends here

  [[nodiscard]] LKV_SHARED bool whole() const { return first_tile == 0 && end_tile == tiles; }
};

// A block has two slots for partial results: for the pass that it continues, and for the one that it opens. Those that
// continue one pass are neighbours.
LKV_SHARED int32_t block_slot(const Schedule& schedule, int32_t cta_group, int32_t member, const WorkItem& item) {
  return member * schedule.cta_groups + cta_group + (item.first_tile == 0 ? schedule.resident : 0);
}

// The work items that are merged into one result. Item i leaves its partial result in slot(i) of the workspace.
struct Split {
  int64_t first_slot = 0;
  int32_t first_offset = 0;
  int32_t count = 1;
  int32_t index = 0;
  int32_t opener = 0;  // the block with the first work item

  [[nodiscard]] LKV_SHARED int64_t slot(int32_t i) const { return first_slot + i + (i == 0 ? first_offset : 0); }
};

// Room for the work items of the longest request that the call's shapes allow.
LKV_SHARED int32_t invariant_slots_a_block(const Problem& problem) {
  return static_cast<int32_t>(min<int64_t>((most_tiles(problem) + 3) / 4, kMaxInvariantSplits));
}

// How many partial results one launch may write.
LKV_SHARED int64_t partial_slots(const Problem& problem, const Schedule& schedule) {
  if (!problem.batch_invariant) return int64_t{2} * schedule.resident;
  const int64_t blocks = schedule.end_row_block == 0
                             ? schedule.row_blocks_before(problem, schedule.jobs, problem.q_tokens)
                             : schedule.end_row_block - schedule.first_row_block + schedule.group_size - 1;
  return blocks * invariant_slots_a_block(problem);
}

// Calls launch(its schedule) for each of the launches that a call takes if none may have more than `most_slots`.
template <class Launch>
void for_each_launch(const Problem& problem, Schedule schedule, int64_t most_slots, const Launch& launch) {
  if (partial_slots(problem, schedule) <= most_slots) return launch(schedule);
  const int64_t blocks = schedule.row_blocks_before(problem, schedule.jobs, problem.q_tokens);
  // A pass that starts in the range may end past it.
  const int64_t most_blocks = most_slots / invariant_slots_a_block(problem) - (schedule.group_size - 1);
  const int64_t step = ceil_div(blocks, ceil_div(blocks, most_blocks));
  for (int64_t first = 0; first < blocks; first += step) {
    schedule.first_row_block = static_cast<int32_t>(first);
    schedule.end_row_block = static_cast<int32_t>(first + step);
    launch(schedule);
  }
}

LKV_SHARED Split invariant_split(const Problem& problem, const Schedule& schedule, const WorkItem& item) {
  const int32_t size = invariant_split_tiles(item.job.tiles());
  const int64_t block = schedule.row_blocks_before(problem, item.job_index, item.job.queries.first_token) +
                        item.first_row / schedule.block_rows - schedule.first_row_block;
  return {block * invariant_slots_a_block(problem), 0, ceil_div(item.job.tiles(), size), item.first_tile / size};
}

}  // namespace lkv
