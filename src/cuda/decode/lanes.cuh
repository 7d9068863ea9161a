// Small steps that the lanes of a warp take together.
#pragma once

#include <cstdint>

#include "core/portable.hpp"

namespace lkv::cuda {

constexpr uint32_t kAllLanes = ~0U;
constexpr float kLog2E = 1.4426950409F;
constexpr float kLn2 = 0.6931471806F;

// Stands for the largest of no scores. It is finite, so that subtracting it from a masked score gives no NaN.
constexpr float kNoScore = -1e30F;

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % 32); }

// Tells the compiler that all lanes agree, which lets it keep loop counters and descriptors in uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

__device__ __forceinline__ int warp_index() { return uniform(static_cast<int>(threadIdx.x / 32)); }

// Keeps a value in its register. Left alone, the compiler would work it out anew for every tile.
__device__ __forceinline__ uint32_t kept(uint32_t value) { return __shfl_sync(kAllLanes, value, lane_index()); }
template <class T>  // in global memory
__device__ __forceinline__ T* kept(T* pointer) {
  T* same = bits_as<T*>(__shfl_sync(kAllLanes, bits_as<uint64_t>(pointer), lane_index()));
  __builtin_assume(__isGlobal(same));
  return same;
}

// In one step, of numbers that are not negative. It passes over NaN.
__device__ __forceinline__ float max_over_warp(float value) {
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(fmaxf(value, 0))));
}

// These two combine the lanes whose numbers differ only in the bits from `first` up to, but without, `end`.
__device__ __forceinline__ float max_over_lanes(float value, int first, int end) {
#pragma unroll
  for (int bit = first; bit < end; bit *= 2) value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, bit));
  return value;
}
__device__ __forceinline__ float sum_over_lanes(float value, int first, int end) {
#pragma unroll
  for (int bit = first; bit < end; bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
}

}  // namespace lkv::cuda
