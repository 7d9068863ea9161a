// The instructions that convert and move small numbers. A pair is two 16-bit values in a word, the first in its low
// half.
#pragma once

#include "hip/isa/registers.cuh"

namespace lkv::hip {

// Each byte of the selector names a byte of the result: 0 to 3 are those of `low`, and 4 to 7 those of `high`.
__device__ __forceinline__ uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  return __builtin_amdgcn_perm(high, low, selector);
}
__device__ __forceinline__ uint32_t low_halves(uint32_t first, uint32_t second) {
  return pick_bytes(first, second, 0x05040100);
}
__device__ __forceinline__ uint32_t high_halves(uint32_t first, uint32_t second) {
  return pick_bytes(first, second, 0x07060302);
}

// For floats that bf16 holds exactly.
__device__ __forceinline__ uint32_t truncated_bf16_pair(float first, float second) {
  return high_halves(bits_as<uint32_t>(first), bits_as<uint32_t>(second));
}

__device__ __forceinline__ float2 floats_from_bf16_pair(uint32_t pair) {
  return {bits_as<float>(pair << 16), bits_as<float>(pair & 0xFFFF0000U)};
}

// Rounds to nearest. gfx942 has no instruction for bf16, and in software a tie goes away from zero, which is cheapest.
template <Codec Operand>
__device__ __forceinline__ uint32_t rounded_pair(float first, float second) {
  const Vector<float, 2> both = {first, second};
  if constexpr (Operand == Codec::kFp16) {
    return bits_as<uint32_t>(__builtin_convertvector(both, Vector<_Float16, 2>));
  } else if constexpr (kIsGfx950) {
    return bits_as<uint32_t>(__builtin_convertvector(both, Vector<__bf16, 2>));
  } else {
    return high_halves(bits_as<uint32_t>(first) + 0x8000, bits_as<uint32_t>(second) + 0x8000);
  }
}

// The fp8 that the target's instructions read.
constexpr Codec kNativeFp8 = kIsGfx950 ? Codec::kE4m3 : Codec::kFnuz;

// Of the word's bytes 0 and 1, or 2 and 3, times a power of two.
template <bool High>
__device__ __forceinline__ uint32_t bf16_pair_from_native_fp8(uint32_t codes, float factor) {
#ifdef __gfx950__
  return bits_as<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(codes, factor, High));
#else
  const Vector<float, 2> values = __builtin_amdgcn_cvt_pk_f32_fp8(static_cast<int>(codes), High) * factor;
  return truncated_bf16_pair(values.x, values.y);
#endif
}

#ifdef __gfx950__
// Of one byte's two codes, the low nibble first, times a power of two.
template <int Byte>
__device__ __forceinline__ uint32_t bf16_pair_from_e2m1(uint32_t codes, float scale) {
  return bits_as<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(codes, scale, Byte));
}

template <int Byte>
__device__ __forceinline__ Vector<float, 2> floats_from_e2m1(uint32_t codes) {
  return __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(codes, 1.0F, Byte);
}
#endif

}  // namespace lkv::hip
