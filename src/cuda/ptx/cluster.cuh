// Clusters, from sm_90: blocks that are resident together, and can write to each other's shared memory.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#data-movement-and-conversion-instructions-st-async
#pragma once

#include <cstdint>

namespace lkv::ptx {

// Every thread of the cluster calls these two in turn. They order no memory but the mbarriers that have been set up.
__device__ __forceinline__ void cluster_arrive() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// The same place in the shared memory of the cluster's block `rank`. Offsets may be added to it.
__device__ __forceinline__ uint32_t in_block(uint32_t address, uint32_t rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// A store that reports its bytes to an mbarrier of the block that it goes to. Both addresses come from in_block(),
// and the cluster has at least two blocks.
__device__ __forceinline__ void send(uint32_t to, uint4 words, uint32_t barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1,%2,%3,%4}, [%5];" ::"r"(to),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(barrier)
               : "memory");
}
__device__ __forceinline__ void send(uint32_t to, uint2 words, uint32_t barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1,%2}, [%3];" ::"r"(to),
               "r"(words.x), "r"(words.y), "r"(barrier)
               : "memory");
}

}  // namespace lkv::ptx
