// The matrix cores' product of 16 x 16 tiles (MFMA), and the read that transposes an operand for it.
//
// Lane l has i = l % 16 and g = l / 16. With n values to a lane, its value j is A[i][n g + j] or B[n g + j][i]. Its
// sum j is D[4 g + j][i].
#pragma once

#include "hip/isa/registers.cuh"

namespace lkv::hip {

constexpr int kMfmaSide = 16;

__device__ __forceinline__ int mfma_index() { return Wave::lane() % kMfmaSide; }
__device__ __forceinline__ int mfma_group() { return Wave::lane() / kMfmaSide; }

// sums + a b, over 16 values of bf16 or fp16.
template <Codec Operand>
__device__ __forceinline__ Floats4 mfma(Words<2> a, Words<2> b, Floats4 sums) {
  if constexpr (Operand == Codec::kFp16) {
    using Halves = Vector<_Float16, 4>;
    return __builtin_amdgcn_mfma_f32_16x16x16f16(bits_as<Halves>(a), bits_as<Halves>(b), sums, 0, 0, 0);
  } else {
    using Halves = Vector<int16_t, 4>;
    return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bits_as<Halves>(a), bits_as<Halves>(b), sums, 0, 0, 0);
  }
}

// The same over 32 values. gfx942 takes two steps, which give that sum since a and b are cut alike.
template <Codec Operand>
__device__ __forceinline__ Floats4 mfma(Words<4> a, Words<4> b, Floats4 sums) {
#ifdef __gfx950__
  if constexpr (Operand == Codec::kFp16) {
    using Halves = Vector<_Float16, 8>;
    return __builtin_amdgcn_mfma_f32_16x16x32_f16(bits_as<Halves>(a), bits_as<Halves>(b), sums, 0, 0, 0);
  } else {
    using Halves = Vector<__bf16, 8>;
    return __builtin_amdgcn_mfma_f32_16x16x32_bf16(bits_as<Halves>(a), bits_as<Halves>(b), sums, 0, 0, 0);
  }
#else
  return mfma<Operand>(Words<2>(a.hi), Words<2>(b.hi), mfma<Operand>(Words<2>(a.lo), Words<2>(b.lo), sums));
#endif
}

#ifdef __gfx950__
// Each lane addresses four 16-bit values in LDS. Lane l's value j is value i % 4 of lane 16 g + 4 j + i / 4.
__device__ __forceinline__ Words<2> read_transposed(const Words<2>* address) {
  using InLds = __attribute__((address_space(3))) Vector<int16_t, 4>;
  return bits_as<Words<2>>(__builtin_amdgcn_ds_read_tr16_b64_v4i16((InLds*)address));
}
#endif

}  // namespace lkv::hip
