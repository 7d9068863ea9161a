// A kernel that finds it can't attend a call exactly asks for a redo. The launch that follows it then attends the whole
// call again, and otherwise ends at once.
#pragma once

#include "cuda/decode/common.cuh"
#include "cuda/ptx/control.cuh"
#include "cuda/ptx/global.cuh"

namespace lkv::cuda {

// A word between the split barriers' counters. Like them, it is zero between calls.
__device__ __forceinline__ uint32_t* redo_flag(const Call& call) { return call.counters + 1; }

__device__ __forceinline__ void ask_for_redo(const Call& call) { atomicOr(redo_flag(call), 1U); }

// By all of a block's threads. Each block that finds the flag set counts itself there, and the last one clears it.
__device__ __forceinline__ bool is_redo_wanted(const Call& call) {
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  const bool is_wanted = threadIdx.x == 0 && ptx::load_acquire(redo_flag(call)) != 0;
  if (is_wanted && atomicAdd(redo_flag(call), 1U) == gridDim.x) *redo_flag(call) = 0;
  // The vote tells ptxas that the warp stays converged.
  return __any_sync(kAllLanes, __syncthreads_or(is_wanted)) != 0;
}

}  // namespace lkv::cuda
