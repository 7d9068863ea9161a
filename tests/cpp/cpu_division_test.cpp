// How the CPU back end divides work among threads.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "cpu/division.hpp"

namespace lkv::cpu {
namespace {

std::vector<RowTile> row_tiles_of(const std::vector<int32_t>& reaches, int32_t rows = kGroup) {
  std::vector<RowTile> row_tiles(reaches.size());
  for (size_t i = 0; i < row_tiles.size(); ++i) {
    row_tiles[i].rows = rows;
    row_tiles[i].reach = reaches[i];
  }
  return row_tiles;
}

// A split row tile's work items have its slots, in order, and no other work item has any.
void expect_sound_slots(const Wave& wave, const std::vector<RowTile>& row_tiles) {
  auto split = wave.splits.begin();
  int32_t next_slot = 0;
  for (const WorkItem& item : wave.items) {
    const bool last = item.end == row_tiles[item.row_tile].reach;
    ASSERT_EQ(item.slot, item.begin == 0 && last ? kWhole : next_slot++);
    if (item.slot == kWhole) continue;
    ASSERT_LT(item.begin, item.end);
    ASSERT_NE(split, wave.splits.end());
    ASSERT_EQ(split->row_tile, item.row_tile);
    ASSERT_EQ(item.slot == split->first_slot, item.begin == 0);
    ASSERT_EQ(item.slot == split->first_slot + split->slots - 1, last);
    if (last) ++split;
  }
  EXPECT_EQ(split, wave.splits.end());
  EXPECT_EQ(wave.slots, next_slot);
}

void expect_sound(const std::vector<Wave>& waves, const std::vector<RowTile>& row_tiles, int threads) {
  int32_t row_tile = 0;
  int32_t token = 0;
  for (const Wave& wave : waves) {
    EXPECT_LE(wave.slots, slot_limit(threads));
    EXPECT_TRUE(std::ranges::is_sorted(wave.range_ends));
    EXPECT_EQ(wave.range_ends.empty() ? 0 : wave.range_ends.back(), wave.items.size());
    expect_sound_slots(wave, row_tiles);
    for (const WorkItem& item : wave.items) {
      ASSERT_EQ(std::pair(item.row_tile, item.begin), std::pair(row_tile, token));
      const bool last = item.end == row_tiles[row_tile].reach;
      token = last ? 0 : item.end;
      row_tile += last ? 1 : 0;
    }
  }
  EXPECT_EQ(row_tile, row_tiles.size());
}

std::vector<int64_t> tokens_by_range(const Wave& wave) {
  std::vector<int64_t> tokens(wave.range_ends.size());
  for (size_t i = 0, range = 0; i < wave.items.size(); ++i) {
    if (i == wave.range_ends[range]) ++range;
    tokens[range] += wave.items[i].end - wave.items[i].begin;
  }
  return tokens;
}

TEST(CpuDivision, CoversEveryTokenOnceWithinTheSlotLimit) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the test must repeat
  for (int round = 0; round < 1000; ++round) {
    std::vector<int32_t> reaches(random() % 40);
    const uint32_t bits = random() % 31 + 1;
    for (int32_t& reach : reaches) reach = static_cast<int32_t>(random() % (1U << (random() % bits)));
    const std::vector<RowTile> row_tiles = row_tiles_of(reaches, static_cast<int32_t>(random() % 128 + 1));
    const int threads = static_cast<int>(random() % 70 + 1);
    expect_sound(divide_evenly(row_tiles, threads), row_tiles, threads);
    expect_sound(divide_invariantly(row_tiles, threads), row_tiles, threads);
  }
}

TEST(CpuDivision, GivesEveryThreadTheSameWork) {
  std::vector<int32_t> skewed(64, 1000);
  skewed[20] = 100000;
  for (const auto& reaches : {std::vector{32768}, std::vector{8192}, std::vector(33, 1024), skewed}) {
    for (const int threads : {2, 7, 16}) {
      const std::vector<int64_t> tokens = tokens_by_range(divide_evenly(row_tiles_of(reaches), threads).front());
      EXPECT_EQ(tokens.size() % threads, 0);
      EXPECT_LE(std::ranges::max(tokens) * tokens.size(), 1.07 * std::reduce(reaches.begin(), reaches.end()));
    }
  }
}

TEST(CpuDivision, SplitsNothingForOneThreadOrLittleWork) {
  EXPECT_EQ(divide_evenly(row_tiles_of({1 << 20, 5}), 1).front().slots, 0);
  EXPECT_EQ(divide_evenly(row_tiles_of({100}), 64).front().range_ends.size(), 1);
}

TEST(CpuDivision, InvariantCutsDependOnTheRequestAlone) {
  const auto cuts = [](const std::vector<Wave>& waves, int32_t row_tile) {
    std::vector<int32_t> ends;
    for (const Wave& wave : waves) {
      for (const WorkItem& item : wave.items) {
        if (item.row_tile == row_tile) ends.push_back(item.end);
      }
    }
    return ends;
  };
  const std::vector<int32_t> alone = cuts(divide_invariantly(row_tiles_of({8192}), 1), 0);
  EXPECT_EQ(alone.size(), 16);
  EXPECT_EQ(cuts(divide_invariantly(row_tiles_of({90000, 0, 77777, 8192, 3}), 5), 3), alone);
}

}  // namespace
}  // namespace lkv::cpu
