// The code in this folder has no vendor in it. It is templated on a Wave, which a back end provides as static members:
//
//   kLanes                               32 or 64
//   lane(), index(), count()             the thread in its wave, the wave in its block, and the block's waves
//   block(), blocks()                    the block in its grid, and the grid's blocks
//   shuffle(value, lane)                 for 4 or 8 bytes
//   shuffle_xor(value, bits)
//   reduce_max(uint32_t)                 over the whole wave
//   pinned(pointer)                      the same global pointer, which the compiler must not work out again
//   ex2, lg2, rcp                        may be approximate, and flush subnormals
//   floor_log2(int)
//   f16x2_from_floats, bf16x2_from_floats, e4m3x2_from_floats, floats_from_f16x2
//   pdl_wait(), pdl_launch_dependents()   nothing, where kernels don't overlap
//
// Its vector types are those that CUDA and HIP share, such as uint4.
#pragma once

#include <cmath>

#include "core/portable.hpp"

namespace lkv::gpu {

constexpr float kLog2E = 1.4426950409F;
constexpr float kLn2 = 0.6931471806F;

// Stands for the largest of no scores. It is finite, so that subtracting it from a masked score gives no NaN.
constexpr float kNoScore = -1e30F;

// These two combine the lanes whose numbers differ only in the bits from `first` up to, but without, `end`.
template <class Wave>
__device__ __forceinline__ float max_over_lanes(float value, int first, int end) {
#pragma unroll
  for (int bit = first; bit < end; bit *= 2) value = fmaxf(value, Wave::shuffle_xor(value, bit));
  return value;
}
template <class Wave>
__device__ __forceinline__ float sum_over_lanes(float value, int first, int end) {
#pragma unroll
  for (int bit = first; bit < end; bit *= 2) value += Wave::shuffle_xor(value, bit);
  return value;
}

}  // namespace lkv::gpu
