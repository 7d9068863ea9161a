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
    ptx::mbarrier_init(ptx::shared_address(&shared.first_asked[i]), 1);
    ptx::mbarrier_init(ptx::shared_address(&shared.loaded[i]), 1);
    ptx::mbarrier_init(ptx::shared_address(&shared.drained[i]), kRoleWarps);
  }
  for (uint64_t& barrier : shared.scores_ready) ptx::mbarrier_init(ptx::shared_address(&barrier), kRoleWarps);
  shared.plan.prepare(2 * kRoleWarps + T::kLoaders);
  ptx::async_proxy_fence();
}

template <int From, int To>
__device__ __forceinline__ void change_registers() {
  if constexpr (To > From) ptx::raise_registers<To>();
  if constexpr (To < From) ptx::lower_registers<To>();
}

// The score warps finish first, so they take the first merge and have its addresses ready. The value warps take the
// other.
template <class T>
__device__ __forceinline__ void merge_share(const Call& call, Duties& duties, bool scorer) {
  const int count = duties.wait_for_count();
  if (count == 0) return;
  const int thread = static_cast<int>(threadIdx.x % kRoleThreads);
  if (!scorer) ptx::barrier_arrive(kWrittenBarrier, 2 * kRoleThreads);
  if (!scorer && count == 1) return;
  const uint32_t barrier = scorer ? kScoreBarrier + 2 : kValueBarrier;
  perform<kRoleThreads>(call, T::kPartial, duties.of[scorer ? 0 : 1], thread, barrier, [&](const Meeting& meeting) {
    ptx::barrier_sync(scorer ? kWrittenBarrier : kValueBarrier, scorer ? 2 * kRoleThreads : kRoleThreads);
    if (thread == 0) meeting.arrive();
  });
}

// All that needs no input is done before the wait for the previous kernel, where it is free.
template <class T>
__global__ __launch_bounds__(32 * kWarps, 1) void decode(const __grid_constant__ Call call,
                                                         const __grid_constant__ RowCopy copy) {
  auto& shared = shared_memory<typename T::Shared>();
  const int warp = warp_index();
  prepare<T>(shared);
  touch_arguments(call, shared.plan);
  touch_arguments(copy, shared.plan);
  __syncthreads();
  ptx::launch_dependents();

  if (warp >= 2 * kRoleWarps) {
    change_registers<kLaunchRegisters, T::kLoaderRegisters>();
    const int loader = warp - 2 * kRoleWarps;
    ptx::wait_for_previous_kernel();
    if (loader < T::kLoaders) {
      Loader<T>(call, copy, shared, loader).run();
    } else if (warp == kWarps - 1) {
      queue_pieces(call, shared.plan);
      fill_idle_rows(call);
    }
    return;
  }
  if (warp < kRoleWarps) {
    change_registers<kLaunchRegisters, T::kValueRegisters>();
    plan_first_piece<kRoleWarps>(call, shared.plan, kPlanBarrier);
    if (64 * warp < T::kLatent || T::kLatent == 512) {
      Accumulator<T, true>(call, copy, shared, warp).run();
    } else {
      Accumulator<T, false>(call, copy, shared, warp).run();
    }
    change_registers<T::kValueRegisters, T::kScoreRegisters>();
  } else {
    change_registers<kLaunchRegisters, T::kScoreRegisters>();
    Scorer<T> scorer(call, copy, shared, warp - kRoleWarps);
    ptx::wait_for_previous_kernel();
    scorer.run();
  }
  merge_share<T>(call, shared.plan.duties, warp >= kRoleWarps);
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
                        : RowCopy{T::kLatentBytes, kTileTokens * T::kLatentBytes, rope_bytes, false, false};
  const bool in_order = cache.page_size > 1 || !problem.map.table;
  copy.runs = !problem.sparse && in_order && cache.latent.row_stride == copy.latent_stride &&
              (joined || cache.rope.row_stride == copy.rope_stride);
  copy.run_limit = cache.page_size > 1 ? cache.page_size : kTileTokens;
  return copy;
}

template <class T>
void launch_with(const Call& call, const DeviceInfo& device, cudaStream_t stream) {
  const LaunchShape shape{dim3(call.schedule.blocks()), dim3(32 * kWarps), sizeof(typename T::Shared)};
  cuda::launch<decode<T>>(shape, device, stream, call, row_copy<T>(call.problem));
}

template <class CacheFormat>
void launch(const Call& call, const DeviceInfo& device, cudaStream_t stream) {
  if (call.problem.cache.latent_dim == 256) {
    if constexpr (CacheFormat::kId != Format::kFp8DsMla)
      launch_with<Traits<CacheFormat, 16, 256>>(call, device, stream);
  } else if (call.schedule.block_rows == 16) {
    launch_with<Traits<CacheFormat, 16, 512>>(call, device, stream);
  } else if constexpr (takes_32_rows(CacheFormat::kId)) {
    launch_with<Traits<CacheFormat, 32, 512>>(call, device, stream);
  }
}

}  // namespace lkv::cuda::narrow
