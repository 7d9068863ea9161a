// How the CPU back end divides work among threads.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "cpu/division.hpp"

namespace lkv::cpu {
namespace {

std::vector<Unit> units_of(const std::vector<int32_t>& reaches, int32_t rows = kGroup) {
  std::vector<Unit> units(reaches.size());
  for (size_t i = 0; i < units.size(); ++i) {
    units[i].rows = rows;
    units[i].reach = reaches[i];
  }
  return units;
}

// A split unit's pieces have its slots, in order, and no other piece has any.
void expect_sound_slots(const Wave& wave, const std::vector<Unit>& units) {
  auto split = wave.splits.begin();
  int32_t next_slot = 0;
  for (const Piece& piece : wave.pieces) {
    const bool last = piece.end == units[piece.unit].reach;
    ASSERT_EQ(piece.slot, piece.begin == 0 && last ? kWhole : next_slot++);
    if (piece.slot == kWhole) continue;
    ASSERT_LT(piece.begin, piece.end);
    ASSERT_NE(split, wave.splits.end());
    ASSERT_EQ(split->unit, piece.unit);
    ASSERT_EQ(piece.slot == split->first_slot, piece.begin == 0);
    ASSERT_EQ(piece.slot == split->first_slot + split->slots - 1, last);
    if (last) ++split;
  }
  EXPECT_EQ(split, wave.splits.end());
  EXPECT_EQ(wave.slots, next_slot);
}

void expect_sound(const std::vector<Wave>& waves, const std::vector<Unit>& units, int threads) {
  int32_t unit = 0;
  int32_t token = 0;
  for (const Wave& wave : waves) {
    EXPECT_LE(wave.slots, slot_limit(threads));
    EXPECT_TRUE(std::ranges::is_sorted(wave.share_ends));
    EXPECT_EQ(wave.share_ends.empty() ? 0 : wave.share_ends.back(), wave.pieces.size());
    expect_sound_slots(wave, units);
    for (const Piece& piece : wave.pieces) {
      ASSERT_EQ(std::pair(piece.unit, piece.begin), std::pair(unit, token));
      const bool last = piece.end == units[unit].reach;
      token = last ? 0 : piece.end;
      unit += last ? 1 : 0;
    }
  }
  EXPECT_EQ(unit, units.size());
}

std::vector<int64_t> tokens_by_share(const Wave& wave) {
  std::vector<int64_t> tokens(wave.share_ends.size());
  for (size_t i = 0, share = 0; i < wave.pieces.size(); ++i) {
    if (i == wave.share_ends[share]) ++share;
    tokens[share] += wave.pieces[i].end - wave.pieces[i].begin;
  }
  return tokens;
}

TEST(CpuDivision, CoversEveryTokenOnceWithinTheSlotLimit) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the test must repeat
  for (int round = 0; round < 1000; ++round) {
    std::vector<int32_t> reaches(random() % 40);
    const uint32_t bits = random() % 31 + 1;
    for (int32_t& reach : reaches) reach = static_cast<int32_t>(random() % (1U << (random() % bits)));
    const std::vector<Unit> units = units_of(reaches, static_cast<int32_t>(random() % 128 + 1));
    const int threads = static_cast<int>(random() % 70 + 1);
    expect_sound(divide_evenly(units, threads), units, threads);
    expect_sound(divide_invariantly(units, threads), units, threads);
  }
}

TEST(CpuDivision, GivesEveryThreadTheSameWork) {
  std::vector<int32_t> skewed(64, 1000);
  skewed[20] = 100000;
  for (const auto& reaches : {std::vector{32768}, std::vector{8192}, std::vector(33, 1024), skewed}) {
    for (const int threads : {2, 7, 16}) {
      const std::vector<int64_t> tokens = tokens_by_share(divide_evenly(units_of(reaches), threads).front());
      EXPECT_EQ(tokens.size() % threads, 0);
      EXPECT_LE(std::ranges::max(tokens) * tokens.size(), 1.07 * std::reduce(reaches.begin(), reaches.end()));
    }
  }
}

TEST(CpuDivision, SplitsNothingForOneThreadOrLittleWork) {
  EXPECT_EQ(divide_evenly(units_of({1 << 20, 5}), 1).front().slots, 0);
  EXPECT_EQ(divide_evenly(units_of({100}), 64).front().share_ends.size(), 1);
}

TEST(CpuDivision, InvariantCutsDependOnTheRequestAlone) {
  const auto cuts = [](const std::vector<Wave>& waves, int32_t unit) {
    std::vector<int32_t> ends;
    for (const Wave& wave : waves) {
      for (const Piece& piece : wave.pieces) {
        if (piece.unit == unit) ends.push_back(piece.end);
      }
    }
    return ends;
  };
  const std::vector<int32_t> alone = cuts(divide_invariantly(units_of({8192}), 1), 0);
  EXPECT_EQ(alone.size(), 16);
  EXPECT_EQ(cuts(divide_invariantly(units_of({90000, 0, 77777, 8192, 3}), 5), 3), alone);
}

}  // namespace
}  // namespace lkv::cpu
