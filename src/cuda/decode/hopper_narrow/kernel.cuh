// The Hopper kernel for up to 32 query rows a block. Tokens lie on the 64-row side of both products, so 16 heads waste
// nothing. A tile passes from a loader warp to the score warps to the value warps.
#pragma once

#include "cuda/decode/hopper_narrow/load.cuh"
#include "cuda/decode/hopper_narrow/score.cuh"
#include "cuda/decode/hopper_narrow/value.cuh"
#include "cuda/launch.hpp"
#include "cuda/ptx/control.cuh"

namespace lkv::cuda::narrow {

template <class T>
__device__ __forceinline__ void prepare(typename T::Shared& shared) {
  if (threadIdx.x != 0) return;
  for (int i = 0; i < T::kStages; ++i) {
    ptx::mbarrier_init(ptx::shared_address(&shared.loaded[i]), 1);
    ptx::mbarrier_init(ptx::shared_address(&shared.drained[i]), kRoleWarps);
  }
  for (int i = 0; i < T::kHandoffs; ++i) {
    ptx::mbarrier_init(ptx::shared_address(&shared.scores_ready[i]), kRoleWarps);
    ptx::mbarrier_init(ptx::shared_address(&shared.scores_used[i]), kRoleWarps);
  }
  shared.plan.prepare(2 * kRoleWarps + T::kLoaders);
  ptx::async_proxy_fence();
}

template <class T>
__global__ __launch_bounds__(32 * kWarps, 1) void decode(const __grid_constant__ Call call,
                                                         const __grid_constant__ RowCopy copy) {
  auto& shared = *reinterpret_cast<typename T::Shared*>(ptx::dynamic_shared());
  const int warp = warp_index();
  prepare<T>(shared);
  ptx::launch_dependents();
  ptx::wait_for_previous_kernel();
  find_first_piece(call, shared.plan);

  if (warp < kRoleWarps) {
    ptx::raise_registers<T::kValueRegisters>();
    Accumulator<T>(call, copy, shared, warp).run();
    merge_splits<kRoleThreads>(call, T::kPartial, shared.plan.duties, static_cast<int>(threadIdx.x), kValueBarrier);
  } else if (warp < 2 * kRoleWarps) {
    if constexpr (T::kScoreRegisters > kLaunchRegisters) ptx::raise_registers<T::kScoreRegisters>();
    Scorer<T>(call, copy, shared, warp - kRoleWarps).run();
  } else {
    ptx::lower_registers<T::kLoaderRegisters>();
    const int loader = warp - 2 * kRoleWarps;
    if (loader < T::kLoaders) {
      Loader<T>(call, copy, shared, loader).run();
    } else if (warp == kWarps - 1) {
      queue_pieces(call, shared.plan);
      fill_idle_rows(call);
    }
  }
}

template <class T>
RowCopy row_copy(const Problem& problem) {
  const CacheView& cache = problem.cache;
  const int32_t rope_bytes = cache.rope_dim * T::Rope::kBits / 8;
  const bool joined = rope_bytes == 0 || (cache.rope.base == cache.latent.base + T::kLatentBytes &&
                                          cache.rope.page_stride == cache.latent.page_stride &&
                                          cache.rope.row_stride == cache.latent.row_stride);
  const int32_t row_bytes = T::kLatentBytes + rope_bytes;
  RowCopy copy = joined ? RowCopy{row_bytes, T::kLatentBytes, row_bytes, true, false}
                        : RowCopy{T::kLatentBytes, kGroupRows * T::kLatentBytes, rope_bytes, false, false};
  const bool in_order = cache.page_size > 1 || !problem.map.table;
  copy.runs = !problem.sparse && in_order && cache.latent.row_stride == copy.latent_stride &&
              (joined || cache.rope.row_stride == copy.rope_stride);
  copy.run_limit = cache.page_size > 1 ? cache.page_size : kGroupRows;
  return copy;
}

template <class T>
void launch_with(const Call& call, const DeviceInfo& device, cudaStream_t stream) {
  const LaunchShape shape{dim3(call.schedule.blocks()), dim3(32 * kWarps), sizeof(typename T::Shared)};
  cuda::launch<decode<T>>(shape, device, stream, call, row_copy<T>(call.problem));
}

template <class CacheFormat>
void launch(const Call& call, const DeviceInfo& device, cudaStream_t stream) {
  const bool few = call.schedule.block_rows == 16;
  if (call.problem.cache.latent_dim == 512) {
    (few ? launch_with<Traits<CacheFormat, 16, 512>> : launch_with<Traits<CacheFormat, 32, 512>>)(call, device, stream);
  } else if constexpr (CacheFormat::kId != Format::kFp8DsMla) {
    (few ? launch_with<Traits<CacheFormat, 16, 256>> : launch_with<Traits<CacheFormat, 32, 256>>)(call, device, stream);
  }
}

}  // namespace lkv::cuda::narrow
