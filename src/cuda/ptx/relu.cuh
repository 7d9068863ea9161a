// The rectifier of the indexer's scores.
#pragma once

namespace lkv::ptx {

// max(x, 0), where NaN stays NaN.
__device__ __forceinline__ float relu(float x) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

}  // namespace lkv::ptx
