// Rings of buffers in shared memory, which one role fills and another drains.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/warp.cuh"

namespace lkv::cuda {

// The compiler may first work this address out where lanes diverge. Then nothing that follows from it would be in a
// uniform register, and the others would not suffice.
template <class Shared>
__device__ __forceinline__ Shared& shared_memory() {
  void* memory = ptx::shared_pointer(uniform(static_cast<int>(ptx::shared_address(ptx::dynamic_shared()))));
  return *static_cast<Shared*>(__builtin_assume_aligned(memory, 1024));  // or structs are copied byte by byte
}

// A place in a ring of buffers.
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
