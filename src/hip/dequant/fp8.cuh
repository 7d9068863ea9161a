// e4m3fn and e4m3fnuz codes as bf16, exactly. Each target converts one of the two, and reads the other with the same
// instruction: a code is worth twice as much in e4m3fn as in e4m3fnuz, and only 0x7F, 0x80 and 0xFF differ otherwise.
#pragma once

#include "hip/dequant/nan_marks.cuh"
#include "hip/isa/convert.cuh"

namespace lkv::hip {

// What the results of widen_fp8 must still be multiplied by.
__device__ constexpr float unit_of(Codec codec) {
  if (codec == Codec::kE4m3 && kNativeFp8 == Codec::kFnuz) return 2;
  return codec == Codec::kFnuz && kNativeFp8 == Codec::kE4m3 ? 0.5F : 1;
}

__device__ __forceinline__ Words<2> widen_native_fp8(uint32_t codes, float factor) {
  return {bf16_pair_from_native_fp8<false>(codes, factor), bf16_pair_from_native_fp8<true>(codes, factor)};
}

// `factor` is a power of two.
template <Codec Stored>
__device__ __forceinline__ Words<2> widen_four_fp8(uint32_t codes, NanMarks& nans, float factor = 1) {
  constexpr uint32_t kMagnitudes = 0x7F7F7F7F;
  constexpr uint32_t kLowestBits = 0x01010101;
  // These two sums answer in each byte's top bit.
  const uint32_t is_above_zero = (codes & kMagnitudes) + kMagnitudes;
  const uint32_t is_all_ones = (codes & kMagnitudes) + kLowestBits;
  if constexpr (Stored == kNativeFp8) {
    return widen_native_fp8(codes, factor);
  } else if constexpr (Stored == Codec::kE4m3) {
    // -0 would read as NaN, so it loses its sign.
    nans.note_top_bits(is_all_ones);
    return widen_native_fp8(codes & (is_above_zero | kMagnitudes), factor);
  } else {
    // The largest magnitude would read as NaN, so it is converted without its last bit, which is then put back.
    constexpr int kLastBitInBf16 = 4;
    nans.note_top_bits(codes & ~is_above_zero);
    const uint32_t last_bits = is_all_ones >> 7 & kLowestBits;
    const Words<2> spread = {pick_bytes(last_bits, 0, 0x04010400), pick_bytes(last_bits, 0, 0x04030402)};
    return widen_native_fp8(codes ^ last_bits, factor) | spread << kLastBitInBf16;
  }
}

template <Codec Stored>
__device__ __forceinline__ Packet widen_fp8(Words<2> codes, NanMarks& nans, float factor = 1) {
  Packet packet;
  packet.lo = widen_four_fp8<Stored>(codes.x, nans, factor);
  packet.hi = widen_four_fp8<Stored>(codes.y, nans, factor);
  return packet;
}

// The factor that applies an e8m0 scale to e4m3fn codes, unit_of included. On gfx942 it is half too small for byte 254,
// under which every value but 0 is 2^118 or more.
__device__ __forceinline__ float e4m3_factor(uint32_t e8m0, NanMarks& nans) {
  nans.note_scale(e8m0 << 23);
  return bits_as<float>((kNativeFp8 == Codec::kE4m3 ? e8m0 : min(e8m0 + 1, 254U)) << 23);
}

__device__ __forceinline__ float widen_e4m3_scale(uint32_t code, NanMarks& nans) {
  const float scale = floats_from_bf16_pair(widen_four_fp8<Codec::kE4m3>(code, nans, unit_of(Codec::kE4m3)).x).x;
  if (kNativeFp8 == Codec::kE4m3) nans.note_top_bits((code & kE4m3Nan) + 1);
  return scale;
}

}  // namespace lkv::hip
