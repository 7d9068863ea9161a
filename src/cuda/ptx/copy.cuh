// Asynchronous copies from global to shared memory.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#data-movement-and-conversion-instructions-asynchronous-copy
#pragma once

#include <cuda.h>

#include <cstdint>

namespace lkv::ptx {

// ---- One thread's copies

// 16 bytes, or as many zeros if `copy` is 0. Both addresses are multiples of 16, and each has its offset added.
template <int ToOffset = 0, int FromOffset = ToOffset>
__device__ __forceinline__ void copy_async_or_zero(uint32_t to, const void* from, uint32_t copy) {
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0 + %3], [%1 + %4], 16, p; }" ::"r"(to),
      "l"(from), "r"(copy), "n"(ToOffset), "n"(FromOffset)
      : "memory");
}

// That for each of so many 128-byte lines, which land Stride apart. Left to the compiler, the offsets would each take
// registers and additions.
template <int Lines, int Stride = 128>
__device__ __forceinline__ void copy_lines_or_zeros(uint32_t to, const void* from, uint32_t copy) {
  if constexpr (Lines > 0) {
    copy_lines_or_zeros<Lines - 1, Stride>(to, from, copy);
    copy_async_or_zero<Stride*(Lines - 1), 128 * (Lines - 1)>(to, from, copy);
  }
}

__device__ __forceinline__ void copy_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's committed groups but the last `Pending`.
template <int Pending>
__device__ __forceinline__ void copy_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Makes one of the barrier's expected arrivals once this thread's copies so far have landed.
__device__ __forceinline__ void copy_async_arrive(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// The barrier's current phase also waits until this thread's copies so far have landed.
__device__ __forceinline__ void copy_async_track(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// ---- TMA copies, from sm_90. Each reports its bytes to an mbarrier.

// An L2 policy for data that is read once.
__device__ __forceinline__ uint64_t evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// The policy of a copy that names none.
__device__ __forceinline__ uint64_t evict_normal_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Addresses and size are multiples of 16.
__device__ __forceinline__ void tma_bulk_copy(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier,
                                              uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

// The other way, and without an mbarrier.
__device__ __forceinline__ void tma_bulk_store(void* to, uint32_t from, uint32_t bytes, uint64_t policy) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" ::"l"(to), "r"(from),
               "r"(bytes), "l"(policy)
               : "memory");
}

// Waits until this thread's stores so far have read their sources.
__device__ __forceinline__ void finish_tma_stores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Copies the map's box from `corner`, innermost axis first, to a multiple of 128. What lies outside the tensor arrives
// as zeros and counts among the bytes. The map is in a __grid_constant__ parameter.
__device__ __forceinline__ void tma_tensor_copy(uint32_t to, const CUtensorMap* map, const int32_t (&corner)[4],
                                                uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%4,%5,%6,%7}], [%2], %3;" ::"r"(to),
      "l"(map), "r"(barrier), "l"(policy), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3])
      : "memory");
}

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

}  // namespace lkv::ptx
