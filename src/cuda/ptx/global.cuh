// Global memory: its caches, and what lets one block read another's results.
#pragma once

#include <cstdint>

namespace lkv::ptx {

// These stay in their place among the other instructions of this folder.
__device__ __forceinline__ uint32_t load_byte(const uint8_t* from) {
  uint32_t value;
  asm volatile("ld.global.u8 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}
template <int Words>
__device__ __forceinline__ void load_words(uint32_t* to, const uint8_t* from) {
  static_assert(Words == 1 || Words == 2 || Words == 4);
  if constexpr (Words == 1) {
    asm volatile("ld.global.b32 %0, [%1];" : "=r"(to[0]) : "l"(from) : "memory");
  } else if constexpr (Words == 2) {
    asm volatile("ld.global.v2.b32 {%0,%1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from) : "memory");
  } else {
    asm volatile("ld.global.v4.b32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "l"(from)
                 : "memory");
  }
}

// Starts bringing the byte into L1.
__device__ __forceinline__ void prefetch(const void* byte) { asm volatile("prefetch.global.L1 [%0];" ::"l"(byte)); }
__device__ __forceinline__ void prefetch_to_l2(const void* byte) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(byte));
}

// The scope of all that follows is the device.

__device__ __forceinline__ uint32_t load_acquire(const uint32_t* from) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}
__device__ __forceinline__ void add_release(uint32_t* to, uint32_t value) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

__device__ __forceinline__ void fence_acq_rel() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

}  // namespace lkv::ptx
