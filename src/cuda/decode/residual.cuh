// fp16 softmax weights underflow about 2^30 below a row's largest. That matters only where the heavy tokens' values
// are far smaller than the light ones'. There, what fp16 lost of each weight is kept as a bf16 residual, and multiplied
// with the values in tf32, which has fp16's precision and fp32's range.
#pragma once

#include "cuda/ptx/math.cuh"
#include "cuda/ptx/matrix.cuh"

namespace lkv::cuda {

constexpr float kF16LeastNormal = 0x1p-14F;

// The most that an underflowing fp16 weight is off by.
constexpr float kF16UnderflowError = 0x1p-25F;

// An error is negligible if the output is this many times as large.
constexpr float kNegligibleRatio = 512;

// Whether either of a pair of fp16 weights is subnormal or zero. The sum carries into the sign only for a normal one.
__device__ __forceinline__ bool has_underflow(uint32_t pair) { return (~(pair + 0x7c007c00U) & 0x80008000U) != 0; }

// A bf16 pair: two weights, less the fp16 pair that they were rounded to.
__device__ __forceinline__ uint32_t weight_residuals(float2 weights, uint32_t rounded) {
  const float2 kept = ptx::floats_from_f16x2(rounded);
  return ptx::bf16x2_from_floats(weights.x - kept.x, weights.y - kept.y);
}

// Takes the fragments of ptx::mma, with bf16 residuals and fp16 values.
__device__ __forceinline__ void add_residual_product(float (&sums)[4], const uint32_t (&residuals)[4],
                                                     const uint32_t (&values)[2]) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    ptx::mma_tf32(sums, ptx::floats_from_bf16x2(residuals[2 * i]), ptx::floats_from_bf16x2(residuals[2 * i + 1]),
                  ptx::floats_from_f16x2(values[i]));
  }
}

}  // namespace lkv::cuda
