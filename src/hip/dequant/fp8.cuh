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

__device__ __forceinline__ Words<2> widen_native_fp8(uint32_t codes) {
  return {bf16_pair_from_native_fp8<false>(codes), bf16_pair_from_native_fp8<true>(codes)};
}

template <Codec Stored>
__device__ __forceinline__ Words<2> widen_four_fp8(uint32_t codes, NanMarks& nans) {
  constexpr uint32_t kMagnitudes = 0x7F7F7F7F;
  constexpr uint32_t kLowestBits = 0x01010101;
  // These two sums answer in each byte's top bit.
  const uint32_t is_above_zero = (codes & kMagnitudes) + kMagnitudes;
  const uint32_t is_all_ones = (codes & kMagnitudes) + kLowestBits;
  if constexpr (Stored == kNativeFp8) {
    return widen_native_fp8(codes);
  } else if constexpr (Stored == Codec::kE4m3) {
    // -0 would read as NaN, so it loses its sign.
    nans.note_top_bits(is_all_ones);
    return widen_native_fp8(codes & (is_above_zero | kMagnitudes));
  } else {
    // The largest magnitude would read as NaN, so it is converted without its last bit, which is then put back.
    constexpr int kLastBitInBf16 = 4;
    nans.note_top_bits(codes & ~is_above_zero);
    const uint32_t last_bits = is_all_ones >> 7 & kLowestBits;
    const Words<2> spread = {pick_bytes(last_bits, 0, 0x04010400), pick_bytes(last_bits, 0, 0x04030402)};
    return widen_native_fp8(codes ^ last_bits) | spread << kLastBitInBf16;
  }
}

template <Codec Stored>
__device__ __forceinline__ Packet widen_fp8(Words<2> codes, NanMarks& nans) {
  Packet packet;
  packet.lo = widen_four_fp8<Stored>(codes.x, nans);
  packet.hi = widen_four_fp8<Stored>(codes.y, nans);
  return packet;
}

}  // namespace lkv::hip
