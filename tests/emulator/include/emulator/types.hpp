// CUDA's qualifiers and vector types, for a host compiler.
#pragma once

#include <cstdint>

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __align__(bytes) alignas(bytes)
#define __builtin_assume(condition) ((condition) ? void() : __builtin_trap())

#define LKV_VECTOR_TYPES(NAME, T)                            \
  struct alignas(2 * sizeof(T)) NAME##2 { T x, y; };         \
  struct alignas(4 * sizeof(T)) NAME##4 { T x, y, z, w; };   \
  inline NAME##2 make_##NAME##2(T x, T y) { return {x, y}; } \
  inline NAME##4 make_##NAME##4(T x, T y, T z, T w) { return {x, y, z, w}; }
LKV_VECTOR_TYPES(int, int32_t)
LKV_VECTOR_TYPES(uint, uint32_t)
LKV_VECTOR_TYPES(float, float)
#undef LKV_VECTOR_TYPES

struct uint3 {
  uint32_t x, y, z;
};

struct dim3 {
  uint32_t x, y, z;
  constexpr dim3(uint32_t width = 1, uint32_t height = 1, uint32_t depth = 1) noexcept
      : x(width), y(height), z(depth) {}
};

// One thread runs at a time, and the scheduler sets these for it.
inline uint3 threadIdx, blockIdx;
inline dim3 blockDim, gridDim;
