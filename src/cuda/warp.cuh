// Small steps that the lanes of a warp take together, and the warp as a Wave for the code in src/gpu.
#pragma once

#include <cstdint>

#include "cuda/ptx/control.cuh"
#include "cuda/ptx/math.cuh"
#include "gpu/wave.cuh"

namespace lkv::cuda {

constexpr uint32_t kAllLanes = ~0U;

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % 32); }

// Tells the compiler that all lanes agree, which lets it keep loop counters and descriptors in uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

__device__ __forceinline__ int warp_index() { return uniform(static_cast<int>(threadIdx.x / 32)); }

// Keeps a value in its register. Left alone, the compiler would work it out anew for every tile.
__device__ __forceinline__ uint32_t pinned(uint32_t value) { return __shfl_sync(kAllLanes, value, lane_index()); }
template <class T>  // in global memory
__device__ __forceinline__ T* pinned(T* pointer) {
  T* same = bits_as<T*>(__shfl_sync(kAllLanes, bits_as<uint64_t>(pointer), lane_index()));
  __builtin_assume(__isGlobal(same));
  return same;
}

// In one step, of numbers that are not negative. It passes over NaN.
__device__ __forceinline__ float max_over_warp(float value) {
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(fmaxf(value, 0))));
}

// The sum of the values of this lane and those below it.
template <class Integer>
__device__ __forceinline__ Integer sum_through_lane(Integer value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const Integer below = __shfl_up_sync(kAllLanes, value, step);
    if (lane_index() >= step) value += below;
  }
  return value;
}

// Blocks are one-dimensional.
struct Warp {
  static constexpr int kLanes = 32;

  __device__ static int lane() { return lane_index(); }
  __device__ static int index() { return static_cast<int>(threadIdx.x / kLanes); }
  __device__ static int count() { return static_cast<int>(blockDim.x / kLanes); }
  __device__ static int block() { return static_cast<int>(blockIdx.x); }
  __device__ static int blocks() { return static_cast<int>(gridDim.x); }

  template <class Value>
  __device__ static Value shuffle(Value value, int lane) {
    return __shfl_sync(kAllLanes, value, lane);
  }
  template <class Value>
  __device__ static Value shuffle_xor(Value value, int bits) {
    return __shfl_xor_sync(kAllLanes, value, bits);
  }
  __device__ static uint32_t reduce_max(uint32_t bits) { return __reduce_max_sync(kAllLanes, bits); }
  __device__ static const uint8_t* pinned(const uint8_t* pointer) { return cuda::pinned(pointer); }

  __device__ static int floor_log2(int x) { return 31 - __clz(x); }
  __device__ static float ex2(float x) { return ptx::ex2(x); }
  __device__ static float lg2(float x) { return ptx::lg2(x); }
  __device__ static float rcp(float x) { return ptx::rcp(x); }
  __device__ static uint32_t f16x2_from_floats(float low, float high) { return ptx::f16x2_from_floats(low, high); }
  __device__ static uint32_t bf16x2_from_floats(float low, float high) { return ptx::bf16x2_from_floats(low, high); }
  __device__ static uint32_t e4m3x2_from_floats(float low, float high) { return ptx::e4m3x2_from_floats(low, high); }
  __device__ static float2 floats_from_f16x2(uint32_t pair) { return ptx::floats_from_f16x2(pair); }

  __device__ static void pdl_wait() { ptx::pdl_wait(); }
  __device__ static void pdl_launch_dependents() { ptx::pdl_launch_dependents(); }
};

__device__ __forceinline__ float max_over_lanes(float value, int first, int end) {
  return gpu::max_over_lanes<Warp>(value, first, end);
}
__device__ __forceinline__ float sum_over_lanes(float value, int first, int end) {
  return gpu::sum_over_lanes<Warp>(value, first, end);
}

}  // namespace lkv::cuda
