// The scalar conversions behind every cache format; docs/formats.md states their rules. Every writer, on any device,
// gives the bytes that these give. They need IEEE arithmetic with subnormals: no fast-math, no flush to zero.
#pragma once

#include <cstdint>

#include "core/portable.hpp"

namespace lkv {

constexpr int kWidthStep = 32;  // the widths of both segments of a row are multiples of this
constexpr int kMxBlock = 32;    // values that share one e8m0 scale
constexpr int kDsBlock = 128;   // values that share one of fp8_ds_mla's float scales

constexpr float kE4m3Max = 448;
constexpr float kE4m3LeastNormal = 0x1p-6F;
constexpr float kFnuzMax = 240;  // fnuz is e4m3fnuz: its bias is 8, and what would be -0 is its one NaN
constexpr float kFnuzLeastNormal = 0x1p-7F;
constexpr float kE2m1Max = 6;

constexpr uint32_t kInfinityBits = 0x7F800000;
constexpr uint32_t kLeastNanBits = kInfinityBits + 1;
constexpr uint32_t kNanBits = 0x7FC00000;
constexpr uint16_t kNan16 = 0x7FFF;  // in bf16 and in fp16
constexpr uint8_t kE4m3Nan = 0x7F;
constexpr uint8_t kFnuzNan = 0x80;
constexpr uint8_t kE8m0Nan = 0xFF;

// CUDA calls refuse e4m3fnuz before any launch, so NVIDIA's kernels carry no code for it.
#ifdef __CUDA_ARCH__
constexpr bool kMayMeetFnuz = false;
#else
constexpr bool kMayMeetFnuz = true;
#endif

// Magnitudes order as their bits do, with NaN above infinity, so an integer maximum finds a block's largest value and
// any NaN in it.
LKV_SHARED uint32_t magnitude_bits(float value) { return bits_as<uint32_t>(value) & 0x7FFFFFFFU; }

// The same, but 0 from `limit` up: by default, for infinity and NaN.
LKV_SHARED uint32_t finite_magnitude_bits(float value, uint32_t limit = kInfinityBits) {
  const uint32_t bits = magnitude_bits(value);
  return bits < limit ? bits : 0;
}

// For exponents from -126 to 127.
LKV_SHARED float power_of_two(int exponent) { return bits_as<float>(static_cast<uint32_t>(exponent + 127) << 23); }

// A float of 1 + ExponentBits + MantissaBits bits, apart from its infinities and NaN.
template <int ExponentBits, int MantissaBits, int Bias = (1 << (ExponentBits - 1)) - 1>
struct Minifloat {
  static constexpr int kBias = Bias;
  static constexpr int kSignBit = ExponentBits + MantissaBits;
  static constexpr int kDropped = 23 - MantissaBits;
  static constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  static constexpr uint32_t kLeastNormal = kRebias + (1U << 23);

  // Rounds to nearest, ties to even, and saturates at the float whose bits are `limit`.
  LKV_SHARED static uint32_t encode(float value, uint32_t limit) {
    const uint32_t bits = min(magnitude_bits(value), limit);
    const uint32_t normal = (bits - kRebias + (1U << (kDropped - 1)) - 1 + ((bits >> kDropped) & 1)) >> kDropped;
    // Adding a float whose last bit is worth one subnormal step leaves the rounded count of steps in its low bits.
    const float carrier = power_of_two(1 - kBias + kDropped);
    const uint32_t subnormal = bits_as<uint32_t>(bits_as<float>(bits) + carrier) - bits_as<uint32_t>(carrier);
    return (bits < kLeastNormal ? subnormal : normal) | (bits_as<uint32_t>(value) >> 31 << kSignBit);
  }

  LKV_SHARED static float decode(uint32_t code) {
    const uint32_t magnitude = code & ((1U << kSignBit) - 1);
    const float subnormal =
        static_cast<float>(static_cast<int32_t>(magnitude)) * power_of_two(1 - kBias - MantissaBits);
    const uint32_t normal = (magnitude << kDropped) + kRebias;
    const uint32_t bits = magnitude < (1U << MantissaBits) ? bits_as<uint32_t>(subnormal) : normal;
    return bits_as<float>(bits | (code >> kSignBit << 31));
  }
};

LKV_SHARED float from_bf16(uint16_t code) { return bits_as<float>(uint32_t{code} << 16); }

LKV_SHARED uint16_t to_bf16(float value) {
  const auto bits = bits_as<uint32_t>(value);
  const uint32_t rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  return static_cast<uint16_t>(magnitude_bits(value) > kInfinityBits ? kNan16 : rounded);
}

LKV_SHARED float from_fp16(uint16_t code) {
  const auto bits = bits_as<uint32_t>(Minifloat<5, 10>::decode(code));
  return bits_as<float>((code & 0x7C00) == 0x7C00 ? bits | kInfinityBits : bits);
}

// 65536 has the code of infinity, so what rounds past 65504 overflows as IEEE 754 asks.
LKV_SHARED uint16_t to_fp16(float value) {
  const uint32_t code = Minifloat<5, 10>::encode(value, magnitude_bits(65536.0F));
  return static_cast<uint16_t>(magnitude_bits(value) > kInfinityBits ? kNan16 : code);
}

LKV_SHARED float from_e4m3(uint8_t code) {
  const auto bits = bits_as<uint32_t>(Minifloat<4, 3>::decode(code));
  return bits_as<float>((code & kE4m3Nan) == kE4m3Nan ? uint32_t{kNanBits} : bits);
}

// Saturates, infinities included.
LKV_SHARED uint8_t to_e4m3(float value) {
  const uint32_t code = Minifloat<4, 3>::encode(value, magnitude_bits(kE4m3Max));
  return static_cast<uint8_t>(magnitude_bits(value) > kInfinityBits ? kE4m3Nan : code);
}

LKV_SHARED float from_fnuz(uint8_t code) {
  const auto bits = bits_as<uint32_t>(Minifloat<4, 3, 8>::decode(code));
  return bits_as<float>(code == kFnuzNan ? uint32_t{kNanBits} : bits);
}

// Saturates, infinities included. A zero loses its sign, which would make it NaN.
LKV_SHARED uint8_t to_fnuz(float value) {
  const uint32_t code = Minifloat<4, 3, 8>::encode(value, magnitude_bits(kFnuzMax));
  const uint32_t number = code == kFnuzNan ? 0 : code;
  return static_cast<uint8_t>(magnitude_bits(value) > kInfinityBits ? kFnuzNan : number);
}

// Reads the low four bits.
LKV_SHARED float from_e2m1(uint8_t code) { return Minifloat<2, 1>::decode(code & 0xFU); }

// Saturates. The format has no NaN: to_mxfp4 leaves that to the block's scale.
LKV_SHARED uint8_t to_e2m1(float value) {
  return static_cast<uint8_t>(Minifloat<2, 1>::encode(value, magnitude_bits(kE2m1Max)));
}

// Byte 0 is 2^-127, a subnormal float.
LKV_SHARED float from_e8m0(uint8_t code) {
  const uint32_t bits = code == 0 ? 1U << 22 : uint32_t{code} << 23;
  return bits_as<float>(code == kE8m0Nan ? uint32_t{kNanBits} : bits);
}

// The scale byte of an MXFP4 block, from the largest magnitude_bits in it. It takes that value into [3.5, 7).
LKV_SHARED uint8_t mxfp4_scale(uint32_t largest) {
  const uint32_t exponent = (largest + 0x200000) >> 23;
  return static_cast<uint8_t>(largest > kInfinityBits ? kE8m0Nan : max(exponent, 2U) - 2);
}

// `scale` is mxfp4_scale of the value's block. Every code of a NaN block is 0.
LKV_SHARED uint8_t to_mxfp4(float value, uint8_t scale) {
  const uint8_t code = to_e2m1(value * power_of_two(127 - min<int>(scale, 253)));
  return scale == kE8m0Nan ? 0 : code;
}

LKV_SHARED float from_mxfp4(uint8_t code, uint8_t scale) { return from_e2m1(code) * from_e8m0(scale); }

// The scale of an fp8 tensor, from its rows' peaks (their largest finite_magnitude_bits): the highest, and the lowest
// other than 0. It leaves room for values 16 times as large, or less where the smallest row needs the range.
LKV_SHARED float fp8_tensor_scale(uint32_t highest_peak, uint32_t lowest_peak) {
  constexpr float kMostRoom = 16;
  constexpr float kLeastScaledPeak = 4 * kE4m3LeastNormal;
  if (highest_peak == 0) return 1;
  const float tight = bits_as<float>(highest_peak) / kE4m3Max;
  float room = kMostRoom;
  while (room > 1 && bits_as<float>(lowest_peak) < tight * room * kLeastScaledPeak) room /= 2;
  return max(tight * room, power_of_two(-126));
}

// Whether a row keeps e4m3's precision under `scale`: its peak, which may be infinite, is neither clipped nor
// subnormal.
LKV_SHARED bool fp8_scale_fits(uint32_t peak, float scale) {
  constexpr float kLargestUnclipped = 464;  // it rounds to 448
  const auto scaled = bits_as<float>(magnitude_bits(bits_as<float>(peak) / scale));
  return peak == 0 || (scaled >= kE4m3LeastNormal && scaled <= kLargestUnclipped);
}

// A code is worth half as much in fnuz, so twice the scale gives the same codes, with the same room and precision.
LKV_SHARED float fnuz_tensor_scale(uint32_t highest_peak, uint32_t lowest_peak) {
  return 2 * fp8_tensor_scale(highest_peak, lowest_peak);
}

LKV_SHARED bool fnuz_scale_fits(uint32_t peak, float scale) {
  constexpr float kLeastClipped = 248;  // it would round to 256
  const auto scaled = bits_as<float>(magnitude_bits(bits_as<float>(peak) / scale));
  return peak == 0 || (scaled >= kFnuzLeastNormal && scaled < kLeastClipped);
}

// The scale of an fp8_ds_mla block, from the largest finite_magnitude_bits in it: the least power of two, from 2^-126
// up, that takes that value to 448 or below.
LKV_SHARED float ds_mla_scale(uint32_t largest) {
  const uint32_t exponent = (largest + 0x1FFFFF) >> 23;
  return bits_as<float>((max(exponent, 9U) - 8) << 23);
}

// For both fp8 formats. It divides, since a product with the reciprocal rounds differently.
LKV_SHARED uint8_t to_fp8(float value, float scale) { return to_e4m3(value / scale); }

LKV_SHARED float from_fp8(uint8_t code, float scale) { return from_e4m3(code) * scale; }

LKV_SHARED uint8_t to_fp8_fnuz(float value, float scale) { return to_fnuz(value / scale); }

LKV_SHARED float from_fp8_fnuz(uint8_t code, float scale) { return from_fnuz(code) * scale; }

}  // namespace lkv
