#include "cpu/division.hpp"

namespace lkv::cpu {
namespace {

// Work is counted in tokens times groups of rows.
constexpr int64_t kRowTileWork = 32;  // packing a group's queries and writing its output
constexpr int64_t kLeastRange = 128;  // less would not pay for its merge
constexpr int64_t kAmpleRange = 2048;
constexpr int kMostRangesAThread = 4;  // several, where there is work for them, even out a slow or busy core
constexpr int32_t kCutStep = 16;       // cuts keep a page's strips whole

constexpr int32_t kLeastInvariantSplit = 512;
constexpr int32_t kMostInvariantSplits = 32;

int64_t groups_of(const RowTile& row_tile) { return ceil_div(row_tile.rows, kGroup); }
int64_t work_of(const RowTile& row_tile) { return groups_of(row_tile) * (row_tile.reach + kRowTileWork); }

void find_reach(const Problem& problem, RowTile& row_tile) {
  const int32_t last = (row_tile.first_row + row_tile.rows - 1) / problem.heads;
  const TokenRange range = problem.attended_by(row_tile.request, row_tile.queries, row_tile.first_row / problem.heads,
                                               last + 1, row_tile.tokens.length);
  row_tile.start = range.begin;
  row_tile.reach = range.end - range.begin;
}

// The part of a query token's list that counts.
TokenSpan list_of(const Problem& problem, int32_t request, QuerySpan queries, int32_t i) {
  const PageMap& map = problem.map;
  return {request * map.table_stride + i * map.token_stride,
          problem.seen_by(request, queries, i, static_cast<int32_t>(map.entries)), true};
}

// Gives slots to the last `count` work items, which make up one row tile, unless it is whole.
void close_row_tile(Wave& wave, int32_t count) {
  if (count == 1) return;
  wave.splits.push_back({wave.items.back().row_tile, wave.slots, count});
  for (auto item = wave.items.end() - count; item != wave.items.end(); ++item) item->slot = wave.slots++;
}

void close_range(Wave& wave) {
  const size_t begin = wave.range_ends.empty() ? 0 : wave.range_ends.back();
  if (wave.items.size() > begin) wave.range_ends.push_back(wave.items.size());
}

int64_t count_ranges(int64_t work, int threads) {
  if (threads == 1) return 1;
  const int64_t rounds = clamp<int64_t>(work / (kAmpleRange * threads), 1, kMostRangesAThread);
  return clamp<int64_t>(work / kLeastRange, 1, rounds * threads);
}

}  // namespace

std::vector<RowTile> list_row_tiles(const DecodeJob& job, int32_t max_rows) {
  const Problem& problem = job.problem;
  std::vector<RowTile> row_tiles;
  const auto add_rows = [&](RowTile row_tile, int32_t begin, int32_t end) {
    for (row_tile.first_row = begin; row_tile.first_row < end; row_tile.first_row += max_rows) {
      row_tile.rows = min(max_rows, end - row_tile.first_row);
      if (!problem.sparse) find_reach(problem, row_tile);
      row_tiles.push_back(row_tile);
    }
  };
  for (int32_t request = 0; request < problem.batch; ++request) {
    RowTile row_tile;
    row_tile.request = request;
    row_tile.queries = problem.queries_of(request);
    if (problem.sparse) {
      for (int32_t i = 0; i < row_tile.queries.count; ++i) {
        row_tile.tokens = list_of(problem, request, row_tile.queries, i);
        if (job.extra) row_tile.extra_tokens = list_of(*job.extra, request, row_tile.queries, i);
        row_tile.reach = row_tile.tokens.length + row_tile.extra_tokens.length;
        add_rows(row_tile, i * problem.heads, (i + 1) * problem.heads);
      }
    } else {
      row_tile.tokens = problem.tokens_of(request);
      add_rows(row_tile, 0, row_tile.queries.count * problem.heads);
    }
  }
  return row_tiles;
}

std::vector<Wave> divide_evenly(const std::vector<RowTile>& row_tiles, int threads) {
  int64_t work = 0;
  for (const RowTile& row_tile : row_tiles) work += work_of(row_tile);
  const int64_t range = max<int64_t>(ceil_div(work, count_ranges(work, threads)), 1);

  std::vector<Wave> waves(1);
  Wave& wave = waves.front();
  int64_t row_tile_start = 0;  // in the line of all the work
  int64_t range_end = range;
  for (int32_t index = 0; index < static_cast<int32_t>(row_tiles.size()); ++index) {
    const RowTile& row_tile = row_tiles[index];
    const int64_t row_tile_end = row_tile_start + work_of(row_tile);
    int32_t begin = 0;
    int32_t count = 1;
    for (; range_end < row_tile_end; range_end += range) {
      const int64_t token = (range_end - row_tile_start) / groups_of(row_tile) - kRowTileWork / 2;
      const auto cut = static_cast<int32_t>((token + kCutStep / 2) / kCutStep * kCutStep);
      if (cut > row_tile.reach - kRowTileWork) break;  // a sliver is cheaper to finish than to merge
      if (cut >= begin + kRowTileWork) {
        wave.items.push_back({index, begin, cut});
        begin = cut;
        ++count;
      }
      close_range(wave);
    }
    wave.items.push_back({index, begin, row_tile.reach});
    close_row_tile(wave, count);
    for (; range_end <= row_tile_end; range_end += range) close_range(wave);
    row_tile_start = row_tile_end;
  }
  close_range(wave);
  return waves;
}

std::vector<Wave> divide_invariantly(const std::vector<RowTile>& row_tiles, int threads) {
  std::vector<Wave> waves(1);
  for (int32_t index = 0; index < static_cast<int32_t>(row_tiles.size()); ++index) {
    const int32_t reach = row_tiles[index].reach;
    const int32_t count = clamp(reach / kLeastInvariantSplit, 1, kMostInvariantSplits);
    const int32_t step = ceil_div(reach, count * kCutStep) * kCutStep;
    if (count > 1 && waves.back().slots + count > slot_limit(threads)) waves.emplace_back();
    Wave& wave = waves.back();
    for (int32_t i = 0; i < count; ++i) {
      wave.items.push_back({index, i * step, min((i + 1) * step, reach)});
      close_range(wave);
    }
    close_row_tile(wave, count);
  }
  return waves;
}

// An even division has fewer cuts than ranges, and a cut makes two slots at most.
int32_t slot_limit(int threads) { return max(2 * kMostRangesAThread * threads, kMostInvariantSplits); }

}  // namespace lkv::cpu
