// A step that the lanes of a warp take together.
#pragma once

#include "cuda/warp.cuh"

namespace lkv::cuda::indexer {

template <class Integer>
__device__ __forceinline__ Integer sum_through_lane(Integer value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const Integer below = __shfl_up_sync(kAllLanes, value, step);
    if (lane_index() >= step) value += below;
  }
  return value;
}

}  // namespace lkv::cuda::indexer
