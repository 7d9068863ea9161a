// What lets one function serve the host and a device.
#pragma once

#include <cstdint>

// Always inlined: the CPU back end compiles these under several instruction sets, and a shared out-of-line copy could
// come from a set that the machine lacks.
#define LKV_HOST inline __attribute__((always_inline))
#if defined(__CUDACC__) || defined(__HIP__)
#define LKV_SHARED __host__ __device__ __forceinline__
#else
#define LKV_SHARED LKV_HOST
#endif

// For a loop that seldom runs: unrolled, it would only lengthen a kernel's cold start.
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define LKV_KEEP_ROLLED _Pragma("unroll 1")
#else
#define LKV_KEEP_ROLLED
#endif

namespace lkv {

template <class T>
LKV_SHARED constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
LKV_SHARED constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
LKV_SHARED constexpr T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

template <class T>
LKV_SHARED constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class To, class From>
LKV_SHARED To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  return __builtin_bit_cast(To, from);
}

}  // namespace lkv
