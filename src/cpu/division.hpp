// How a decode call's work is divided among threads. These are pure functions of the lengths and the thread count.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/routines.hpp"

namespace lkv::cpu {

constexpr int32_t kWhole = -1;

// Tokens [begin, end) of a unit.
struct Piece {
  int32_t unit = 0;
  int32_t begin = 0;
  int32_t end = 0;
  int32_t slot = kWhole;  // where its sums wait for the unit's other pieces
};

// A unit in several pieces, which have consecutive slots.
struct SplitUnit {
  int32_t unit = 0;
  int32_t first_slot = 0;
  int32_t slots = 0;
};

// Threads take a wave's shares as they come free, and then merge its split units. The next wave uses the slots again.
struct Wave {
  std::vector<Piece> pieces;
  std::vector<size_t> share_ends;  // share i is the pieces from share_ends[i - 1] up to share_ends[i]
  std::vector<SplitUnit> splits;
  int32_t slots = 0;
};

std::vector<Unit> list_units(const Problem& problem, int32_t max_rows);

// One wave of equal shares, cut wherever they end.
std::vector<Wave> divide_evenly(const std::vector<Unit>& units, int threads);

// Each unit is cut by its own reach alone, so its bits depend on nothing else, not even on `threads`.
std::vector<Wave> divide_invariantly(const std::vector<Unit>& units, int threads);

// No wave has more slots than this, whatever the lengths.
int32_t slot_limit(int threads);

}  // namespace lkv::cpu
