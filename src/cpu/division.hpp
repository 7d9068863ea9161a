// How a decode call's work is divided among threads. These are pure functions of the lengths and the thread count.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/routines.hpp"

namespace lkv::cpu {

constexpr int32_t kWhole = -1;

// Tokens [begin, end) of a row tile's reach.
struct WorkItem {
  int32_t row_tile = 0;
  int32_t begin = 0;
  int32_t end = 0;
  int32_t slot = kWhole;  // where its sums wait for the row tile's other work items
};

// A row tile in several work items, which have consecutive slots.
struct SplitRowTile {
  int32_t row_tile = 0;
  int32_t first_slot = 0;
  int32_t slots = 0;
};

// Threads take a wave's ranges as they come free, then merge its split row tiles. The next wave reuses the slots.
struct Wave {
  std::vector<WorkItem> items;
  std::vector<size_t> range_ends;  // range i is the work items from range_ends[i - 1] up to range_ends[i]
  std::vector<SplitRowTile> splits;
  int32_t slots = 0;
};

std::vector<RowTile> list_row_tiles(const DecodeJob& job, int32_t max_rows);

// One wave of equal ranges, cut wherever they end.
std::vector<Wave> divide_evenly(const std::vector<RowTile>& row_tiles, int threads);

// Each row tile is cut by its own reach alone, so its bits depend on nothing else, not even on `threads`.
std::vector<Wave> divide_invariantly(const std::vector<RowTile>& row_tiles, int threads);

// No wave has more slots than this, whatever the lengths.
int32_t slot_limit(int threads);

}  // namespace lkv::cpu
