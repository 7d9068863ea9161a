// One thread's asynchronous copies, beside those of copy.cuh. They join the same commit groups.
#pragma once

#include <cstdint>

namespace lkv::ptx {

// 4 bytes. Both addresses are multiples of 4.
__device__ __forceinline__ void copy_async_word(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// The same, of which only the first `bytes` are read. The others become zeros.
__device__ __forceinline__ void copy_async_word(uint32_t to, const void* from, uint32_t bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// 16 bytes that other blocks of the SM read too, so they go through L1.
__device__ __forceinline__ void copy_async_cached(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// 16 bytes, under an L2 policy. Where ptxas can split a uniform part off `to`, it makes an illegal instruction of this.
// So `to` must be a pinned() value plus a constant.
__device__ __forceinline__ void copy_async(uint32_t to, const void* from, uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "l"(policy)
               : "memory");
}

}  // namespace lkv::ptx
