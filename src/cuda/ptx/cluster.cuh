// Clusters, from sm_90: blocks that run together and reach each other's shared memory. A block must have started, and
// must not exit, while another reaches into it.
#pragma once

#include <cstdint>

#include "core/portable.hpp"

namespace lkv::ptx {

__device__ __forceinline__ uint32_t cluster_rank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}
__device__ __forceinline__ uint32_t cluster_size() {
  uint32_t size;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}

// Every thread of the cluster arrives (releasing its writes), then waits (acquiring the others').
__device__ __forceinline__ void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same place in the shared memory of the block of this rank.
__device__ __forceinline__ uint32_t remote_address(uint32_t address, uint32_t rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// T has 4, 8 or 16 bytes.
template <class T>
__device__ __forceinline__ T load_remote(uint32_t from) {
  if constexpr (sizeof(T) == 16) {
    uint4 v;
    asm volatile("ld.shared::cluster.v4.b32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(from)
                 : "memory");
    return bits_as<T>(v);
  } else if constexpr (sizeof(T) == 8) {
    uint2 v;
    asm volatile("ld.shared::cluster.v2.b32 {%0,%1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(from) : "memory");
    return bits_as<T>(v);
  } else {
    uint32_t v;
    asm volatile("ld.shared::cluster.b32 %0, [%1];" : "=r"(v) : "r"(from) : "memory");
    return bits_as<T>(v);
  }
}

template <class T>
__device__ __forceinline__ void store_remote(uint32_t to, const T& value) {
  if constexpr (sizeof(T) == 16) {
    const auto v = bits_as<uint4>(value);
    asm volatile("st.shared::cluster.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
                 : "memory");
  } else if constexpr (sizeof(T) == 8) {
    const auto v = bits_as<uint2>(value);
    asm volatile("st.shared::cluster.v2.b32 [%0], {%1,%2};" ::"r"(to), "r"(v.x), "r"(v.y) : "memory");
  } else {
    asm volatile("st.shared::cluster.b32 [%0], %1;" ::"r"(to), "r"(bits_as<uint32_t>(value)) : "memory");
  }
}

}  // namespace lkv::ptx
