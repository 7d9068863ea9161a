// Global memory: its caches, and what lets one block read another's results.
#pragma once

#include <cstdint>

namespace lkv::ptx {

// Starts bringing the byte into L1.
__device__ __forceinline__ void prefetch(const void* byte) { asm volatile("prefetch.global.L1 [%0];" ::"l"(byte)); }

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
