// The launch of a kernel that shares out rows as gpu/rows.cuh does.
#pragma once

#include "cuda/launch.hpp"
#include "cuda/warp.cuh"
#include "gpu/rows.cuh"

namespace lkv::cuda {

// Enough to fill an SM twice over. Each block loops, so no grid limit bounds a call.
constexpr int kBlocksPerSm = 64;
constexpr int kMaxRowThreads = Warp::kLanes * gpu::kMaxRowWaves;

inline LaunchShape row_shape(int64_t rows, int32_t latent_dim, int32_t rope_dim, const DeviceInfo& device) {
  const auto blocks = static_cast<uint32_t>(min(rows, int64_t{kBlocksPerSm} * device.sm_count));
  const int warps = min(gpu::waves_for<Warp>(latent_dim) + gpu::waves_for<Warp>(rope_dim), gpu::kMaxRowWaves);
  return {dim3(blocks), dim3(Warp::kLanes * warps)};
}

}  // namespace lkv::cuda
