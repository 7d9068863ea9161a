// Asynchronous copies from global to shared memory.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#data-movement-and-conversion-instructions-asynchronous-copy
#pragma once

#include <cuda.h>

#include <cstdint>

namespace lkv::ptx {

// ---- One thread's copies

// Both addresses are multiples of Bytes. The first `valid` bytes are read, and the rest are written as zeros.
template <int Bytes>
__device__ __forceinline__ void copy_async(uint32_t to, const void* from, uint32_t valid) {
  static_assert(Bytes == 4 || Bytes == 8 || Bytes == 16);
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(Bytes), "r"(valid)
                 : "memory");
  }
}
template <int Bytes>
__device__ __forceinline__ void copy_async(uint32_t to, const void* from) {
  copy_async<Bytes>(to, from, Bytes);
}
// 16 bytes, or as many zeros if `copy` is 0. Its predicate costs fewer instructions than a count of bytes does.
__device__ __forceinline__ void copy_async_or_zero(uint32_t to, const void* from, uint32_t copy) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(to),
               "l"(from), "r"(copy)
               : "memory");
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

// ---- Bulk copies, from sm_90. Each reports its bytes to an mbarrier.

// An L2 policy for data that is read once.
__device__ __forceinline__ uint64_t evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

#define LKV_BULK_COPY(BEFORE)                                                                                 \
  asm volatile("{ " BEFORE "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint" \
               " [%0], [%1], %2, [%3], %4; }" ::"r"(to),                                                      \
               "l"(from), "r"(bytes), "r"(barrier), "l"(policy)                                               \
               : "memory")

// Addresses and size are multiples of 16.
__device__ __forceinline__ void bulk_copy(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier,
                                          uint64_t policy) {
  LKV_BULK_COPY("");
}

// One copy, for which all lanes give the same arguments.
__device__ __forceinline__ void bulk_copy_by_warp(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier,
                                                  uint64_t policy) {
  LKV_BULK_COPY(".reg .pred p; elect.sync _|p, 0xffffffff; @p ");
}
#undef LKV_BULK_COPY

#define LKV_TENSOR_COPY(RANK, CORNER, HINT, POLICY, ...)                                                  \
  asm volatile("cp.async.bulk.tensor." #RANK "d.shared::cluster.global.mbarrier::complete_tx::bytes" HINT \
               " [%0], [%1, {" CORNER "}], [%2]" POLICY ";" ::"r"(to),                                    \
               "l"(map), "r"(barrier), "l"(policy), __VA_ARGS__                                           \
               : "memory")
#define LKV_TENSOR_COPY_ANY_RANK(...)                                                                                 \
  static_assert(Rank >= 2 && Rank <= 5);                                                                              \
  if constexpr (Rank == 2) {                                                                                          \
    LKV_TENSOR_COPY(2, "%4,%5", __VA_ARGS__, "r"(corner[0]), "r"(corner[1]));                                         \
  } else if constexpr (Rank == 3) {                                                                                   \
    LKV_TENSOR_COPY(3, "%4,%5,%6", __VA_ARGS__, "r"(corner[0]), "r"(corner[1]), "r"(corner[2]));                      \
  } else if constexpr (Rank == 4) {                                                                                   \
    LKV_TENSOR_COPY(4, "%4,%5,%6,%7", __VA_ARGS__, "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]));   \
  } else {                                                                                                            \
    LKV_TENSOR_COPY(5, "%4,%5,%6,%7,%8", __VA_ARGS__, "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]), \
                    "r"(corner[4]));                                                                                  \
  }

// Copies the map's box from `corner`, innermost axis first, to a multiple of 128. What lies outside the tensor arrives
// as zeros and counts among the bytes. The map is in a __grid_constant__ parameter.
template <int Rank>
__device__ __forceinline__ void tensor_copy(uint32_t to, const CUtensorMap* map, const int32_t (&corner)[Rank],
                                            uint32_t barrier) {
  const uint64_t policy = 0;
  LKV_TENSOR_COPY_ANY_RANK("", "")
}
template <int Rank>
__device__ __forceinline__ void tensor_copy(uint32_t to, const CUtensorMap* map, const int32_t (&corner)[Rank],
                                            uint32_t barrier,
                                            uint64_t policy){LKV_TENSOR_COPY_ANY_RANK(".L2::cache_hint", ", %3")}
#undef LKV_TENSOR_COPY
#undef LKV_TENSOR_COPY_ANY_RANK

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

}  // namespace lkv::ptx
