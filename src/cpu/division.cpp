#include "cpu/division.hpp"

namespace lkv::cpu {
namespace {

// Work is counted in tokens times groups of rows.
constexpr int64_t kUnitWork = 32;     // packing a group's queries and writing its output
constexpr int64_t kLeastShare = 128;  // less would not pay for its merge
constexpr int64_t kAmpleShare = 2048;
constexpr int kMostSharesAThread = 4;  // several, where there is work for them, even out a slow or busy core
constexpr int32_t kCutStep = 16;       // cuts keep a page's strips whole

constexpr int32_t kLeastInvariantPiece = 512;
constexpr int32_t kMostInvariantPieces = 32;

int64_t groups_of(const Unit& unit) { return ceil_div(unit.rows, kGroup); }
int64_t work_of(const Unit& unit) { return groups_of(unit) * (unit.reach + kUnitWork); }

int32_t reach_of(const Problem& problem, const Unit& unit) {
  int32_t reach = 0;
  const int32_t last = (unit.first_row + unit.rows - 1) / problem.heads;
  for (int32_t i = unit.first_row / problem.heads; i <= last; ++i) {
    reach = max(reach, problem.seen_by(unit.request, unit.queries, i, unit.tokens.length));
  }
  return reach;
}

// Gives slots to the last `count` pieces, which make up one unit, unless it is whole.
void close_unit(Wave& wave, int32_t count) {
  if (count == 1) return;
  wave.splits.push_back({wave.pieces.back().unit, wave.slots, count});
  for (auto piece = wave.pieces.end() - count; piece != wave.pieces.end(); ++piece) piece->slot = wave.slots++;
}

void close_share(Wave& wave) {
  const size_t begin = wave.share_ends.empty() ? 0 : wave.share_ends.back();
  if (wave.pieces.size() > begin) wave.share_ends.push_back(wave.pieces.size());
}

int64_t count_shares(int64_t work, int threads) {
  if (threads == 1) return 1;
  const int64_t rounds = clamp<int64_t>(work / (kAmpleShare * threads), 1, kMostSharesAThread);
  return clamp<int64_t>(work / kLeastShare, 1, rounds * threads);
}

}  // namespace

std::vector<Unit> list_units(const Problem& problem, int32_t max_rows) {
  std::vector<Unit> units;
  const auto add_rows = [&](Unit unit, int32_t begin, int32_t end) {
    for (unit.first_row = begin; unit.first_row < end; unit.first_row += max_rows) {
      unit.rows = min(max_rows, end - unit.first_row);
      unit.reach = problem.sparse ? unit.tokens.length : reach_of(problem, unit);
      units.push_back(unit);
    }
  };
  const PageMap& map = problem.map;
  for (int32_t request = 0; request < problem.batch; ++request) {
    Unit unit;
    unit.request = request;
    unit.queries = problem.queries_of(request);
    if (problem.sparse) {
      for (int32_t i = 0; i < unit.queries.count; ++i) {
        unit.tokens = {request * map.table_stride + i * map.token_stride, static_cast<int32_t>(map.entries), true};
        add_rows(unit, i * problem.heads, (i + 1) * problem.heads);
      }
    } else {
      unit.tokens = problem.tokens_of(request);
      add_rows(unit, 0, unit.queries.count * problem.heads);
    }
  }
  return units;
}

std::vector<Wave> divide_evenly(const std::vector<Unit>& units, int threads) {
  int64_t work = 0;
  for (const Unit& unit : units) work += work_of(unit);
  const int64_t share = max<int64_t>(ceil_div(work, count_shares(work, threads)), 1);

  std::vector<Wave> waves(1);
  Wave& wave = waves.front();
  int64_t unit_start = 0;  // in the line of all the work
  int64_t share_end = share;
  for (int32_t index = 0; index < static_cast<int32_t>(units.size()); ++index) {
    const Unit& unit = units[index];
    const int64_t unit_end = unit_start + work_of(unit);
    int32_t begin = 0;
    int32_t count = 1;
    for (; share_end < unit_end; share_end += share) {
      const int64_t token = (share_end - unit_start) / groups_of(unit) - kUnitWork / 2;
      const auto cut = static_cast<int32_t>((token + kCutStep / 2) / kCutStep * kCutStep);
      if (cut > unit.reach - kUnitWork) break;  // a sliver is cheaper to finish than to merge
      if (cut >= begin + kUnitWork) {
        wave.pieces.push_back({index, begin, cut});
        begin = cut;
        ++count;
      }
      close_share(wave);
    }
    wave.pieces.push_back({index, begin, unit.reach});
    close_unit(wave, count);
    for (; share_end <= unit_end; share_end += share) close_share(wave);
    unit_start = unit_end;
  }
  close_share(wave);
  return waves;
}

std::vector<Wave> divide_invariantly(const std::vector<Unit>& units, int threads) {
  std::vector<Wave> waves(1);
  for (int32_t index = 0; index < static_cast<int32_t>(units.size()); ++index) {
    const int32_t reach = units[index].reach;
    const int32_t count = clamp(reach / kLeastInvariantPiece, 1, kMostInvariantPieces);
    const int32_t step = ceil_div(reach, count * kCutStep) * kCutStep;
    if (count > 1 && waves.back().slots + count > slot_limit(threads)) waves.emplace_back();
    Wave& wave = waves.back();
    for (int32_t i = 0; i < count; ++i) {
      wave.pieces.push_back({index, i * step, min((i + 1) * step, reach)});
      close_share(wave);
    }
    close_unit(wave, count);
  }
  return waves;
}

// An even division has fewer cuts than shares, and a cut makes two slots at most.
int32_t slot_limit(int threads) { return max(2 * kMostSharesAThread * threads, kMostInvariantPieces); }

}  // namespace lkv::cpu
