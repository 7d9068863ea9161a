// How a writer chooses a block's scale and rounds its values under it, and where the scales lie. Each rule is that of
// the engine whose cache the format is; docs/formats.md states them.
#pragma once

#include <cstdint>

#include "core/format/codec.hpp"
#include "core/portable.hpp"

namespace lkv {

enum class ScaleRule : uint8_t {
  kNoBlocks,
  // For e4m3 codes: the least power of two under which the block fits.
  kPowerOfTwo,
  kFlooredPowerOfTwo,  // no block counts as smaller than 1e-4
  // For e2m1 codes under an e8m0 scale.
  kEven,             // see mxfp4_scale
  kCeiling,          // the least power of two under which the block fits
  kCeilingTiesAway,  // the same, from 2^-33 up, and ties between codes go away from zero
  // For e2m1 codes under an e4m3 scale: a sixth of the largest magnitude, to nearest.
  kNearest,
  kNearestByReciprocal,  // values are multiplied by the scale's reciprocal, which moves some ties
};

enum class ScalePlace : uint8_t {
  kOwnTensor,
  kAfterLatent,  // in the row, between its two segments
  kAfterRow,
  kAfterRowOrOwnTensor,
  kAfterPage,  // a page holds all its tokens' codes, then all their scales
};

constexpr int kLargestBlock = 128;

struct BlockScales {
  ScaleRule rule = ScaleRule::kNoBlocks;
  ScalePlace place = ScalePlace::kOwnTensor;
  uint8_t block = 1;        // values that share a scale: a power of two
  bool transposed = false;  // a row's 32 scales lie as 4 runs of 8, each with every fourth

  // Which of a row's scales serves a column.
  [[nodiscard]] LKV_SHARED constexpr int32_t index_of(int32_t column) const {
#ifdef __CUDA_ARCH__
    const int32_t index = column >> (__ffs(block) - 1);
#else
    const int32_t index = column >> __builtin_ctz(block);
#endif
    return transposed ? (index & 3) * 8 + (index >> 2) : index;
  }
};

// The scale of a block of e4m3 codes, from the largest finite_magnitude_bits in it. It is a normal power of two.
LKV_SHARED float e4m3_block_scale(ScaleRule rule, uint32_t largest) {
  return ds_mla_scale(rule == ScaleRule::kFlooredPowerOfTwo ? max(largest, magnitude_bits(1e-4F)) : largest);
}

// For a normal power of two.
LKV_SHARED uint8_t to_e8m0(float scale) { return static_cast<uint8_t>(bits_as<uint32_t>(scale) >> 23); }

// The scale byte of a block of e2m1 codes, from the largest magnitude_bits in it. It is NaN if one of those is.
LKV_SHARED uint8_t e2m1_block_scale(ScaleRule rule, uint32_t largest) {
  if (rule == ScaleRule::kEven) return mxfp4_scale(largest);
  if (rule == ScaleRule::kNearest || rule == ScaleRule::kNearestByReciprocal) {
    constexpr float kLeastE4m3 = 0x1p-9F;
    return to_e4m3(max(bits_as<float>(largest) * (1 / kE2m1Max), kLeastE4m3));
  }
  const uint32_t least = rule == ScaleRule::kCeilingTiesAway ? 127 - 33 : 1;
  const uint32_t exponent = (largest + 0x3FFFFF) >> 23;  // it carries where the mantissa is past 1.5
  return static_cast<uint8_t>(largest > kInfinityBits ? kE8m0Nan : max(exponent, least + 2) - 2);
}

// `scale` is e2m1_block_scale of the value's block. Every code of a NaN block is 0.
LKV_SHARED uint8_t to_block_e2m1(ScaleRule rule, float value, uint8_t scale) {
  if (rule == ScaleRule::kEven || rule == ScaleRule::kCeiling) return to_mxfp4(value, scale);
  if (rule == ScaleRule::kCeilingTiesAway) {
    const float scaled = value * power_of_two(127 - min<int>(scale, 253));
    // A tie has a last bit of 0, so setting that bit moves nothing else past one. This writer has no code for -0.
    const uint8_t code = to_e2m1(bits_as<float>(bits_as<uint32_t>(scaled) | 1));
    return scale == kE8m0Nan || scaled == 0 ? 0 : code;
  }
  const float divisor = from_e4m3(scale);
  const uint8_t code = to_e2m1(rule == ScaleRule::kNearest ? value / divisor : value * (1 / divisor));
  return scale == kE4m3Nan ? 0 : code;
}

}  // namespace lkv
