// Programmatic dependent launch (PDL), and the division of registers among warpgroups.
#pragma once

#include <cstdint>

namespace lkv::ptx {

// Lets the stream's next kernel start. Before sm_90 kernels don't overlap, and these two do nothing.
__device__ __forceinline__ void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Returns once the stream's previous kernel has finished. Every kernel calls it before it touches global memory.
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A loop, since nanosleep may take twice as long as it is asked to.
__device__ __forceinline__ void pause(uint32_t clocks) {
  const auto start = static_cast<uint32_t>(clock());
  while (static_cast<uint32_t>(clock()) - start < clocks) {
  }
}

// True in one lane of a whole warp, from sm_90. Under a test of the lane's number, a bulk copy becomes a loop.
__device__ __forceinline__ bool elect() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// sm_90a only; a whole warpgroup calls these.
template <int Registers>
__device__ __forceinline__ void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
__device__ __forceinline__ void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace lkv::ptx
