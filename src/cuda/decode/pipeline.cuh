// Pipelines: rings of stages in shared memory, which producer warps fill and consumer warps drain.
#pragma once

#include "cuda/decode/tensor_maps.hpp"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/warp.cuh"

namespace lkv::cuda {

// The address is marked as uniform. Otherwise the compiler may compute it in divergent code, and then keeps all
// addresses that derive from it in ordinary registers, of which there are too few.
template <class Shared>
__device__ __forceinline__ Shared& shared_memory() {
  void* memory = ptx::shared_pointer(uniform(static_cast<int>(ptx::shared_address(ptx::dynamic_shared()))));
  return *static_cast<Shared*>(__builtin_assume_aligned(memory, 1024));  // or structs are copied byte by byte
}

// A stage of a ring, and the phase of its barriers.
template <int Size>
struct PipelineState {
  int index = 0;
  uint32_t phase = 0;  // modulo 2

  __device__ void step(int places = 1) {
    index += places;
    if (index >= Size) index -= Size, phase ^= 1;
  }
};

__device__ __forceinline__ void wait(uint64_t& barrier, uint32_t parity) {
  ptx::mbarrier_wait(ptx::shared_address(&barrier), parity);
}

// Every lane arrives for itself: racecheck doesn't follow a hand-over that one lane makes for its warp.
__device__ __forceinline__ void signal(uint64_t& barrier) { ptx::mbarrier_arrive(ptx::shared_address(&barrier)); }

__device__ __forceinline__ void expect_warps(uint64_t& barrier, int warps) {
  ptx::mbarrier_init(ptx::shared_address(&barrier), 32 * warps);
}

__device__ __forceinline__ void prefetch_tensor_maps(const TensorMaps& maps) {
  if (maps.usable) ptx::prefetch_tensor_map(&maps.latent);
  if (maps.usable && !maps.joined) ptx::prefetch_tensor_map(&maps.rope);
}

template <int Words>
__device__ __forceinline__ void load_words(uint32_t (&words)[Words], uint32_t from) {
  struct alignas(4 * Words) Vector {
    uint32_t words[Words];
  };
  const auto vector = ptx::load_shared<Vector>(from);
#pragma unroll
  for (int i = 0; i < Words; ++i) words[i] = vector.words[i];
}

}  // namespace lkv::cuda
