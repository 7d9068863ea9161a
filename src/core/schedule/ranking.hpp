// The order in which `select` ranks scores, on every back end.
#pragma once

#include <cstdint>

#include "core/format/codec.hpp"
#include "core/portable.hpp"

namespace lkv {

// A better score has a larger rank. Both zeros have the same, and NaN has the lowest, under that of -infinity.
LKV_SHARED uint32_t rank_of(float score) {
  constexpr uint32_t kZero = 0x80000000U;
  const uint32_t magnitude = magnitude_bits(score);
  if (magnitude > kInfinityBits) return 0;
  return bits_as<uint32_t>(score) >= kZero ? kZero - magnitude : kZero + magnitude;
}

// The rank of the worst score that is taken, and how many of that rank are.
struct Threshold {
  uint32_t rank = 0;
  int32_t ties = 0;
};

// A radix selection finds that rank a digit at a time, from the top.
constexpr int kRankDigitBits = 11;
constexpr int kRankPasses = 3;
LKV_SHARED int rank_shift(int pass) { return max(32 - (pass + 1) * kRankDigitBits, 0); }

// No cache has this slot. It fills the lists of a request with a bad index, so that its attention is NaN.
constexpr int32_t kBadSlot = INT32_MAX;

}  // namespace lkv
