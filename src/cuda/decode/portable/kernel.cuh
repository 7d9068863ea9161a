// The kernel for every GPU since Ampere: mma.sync and cp.async, with 16 query rows on the 16-row side of both products.
#pragma once

#include "cuda/decode/portable/producer.cuh"
#include "cuda/decode/portable/score.cuh"
#include "cuda/decode/portable/value.cuh"
#include "cuda/launch.hpp"
#include "cuda/ptx/control.cuh"

namespace lkv::cuda::portable {

template <class T>
__device__ __forceinline__ void prepare(typename T::Shared& shared) {
  for (int i = 0; i < T::kStages; ++i) {
    expect_warps(shared.loaded[i], 1);
    expect_warps(shared.drained[i], kValueWarps);
  }
  for (int i = 0; i < T::kScoreGroups; ++i) {
    expect_warps(shared.weighed[i], kGroupWarps);
    expect_warps(shared.taken[i], kValueWarps);
  }
  shared.work.prepare(T::kWorkerWarps + T::kProducers, T::kWorkerWarps);
}

template <class T>
__global__ __launch_bounds__(32 * T::kWarps, 1) void decode(const __grid_constant__ Call call) {
  auto& shared = *reinterpret_cast<typename T::Shared*>(ptx::dynamic_shared());
  const int warp = warp_index();
  prologue(call, shared.work, warp, [&] { prepare<T>(shared); });

  if (warp < T::kWorkerWarps) {
    if (warp < kValueWarps) {
      run_value_warp<T>(call, shared);
    } else {
      ptx::pdl_wait();
      run_score_warp<T>(call, shared, warp - kValueWarps);
    }
    combine_splits<32 * T::kWorkerWarps>(call, partial_layout(call.problem), shared.work.combines,
                                         static_cast<int>(threadIdx.x), kWorkerBarrier);
    return;
  }
  ptx::pdl_wait();
  if (warp < T::kWorkerWarps + T::kProducers) {
    Producer<T>(call, shared, warp - T::kWorkerWarps).run();
  } else {
    run_tile_scheduler(call, shared.work);
    gpu::fill_idle_rows<Warp>(call);
  }
}

template <Format Id>
void launch_format(const Call& call, const DeviceInfo& device, cudaStream_t stream) {
  using T = Traits<Id>;
  const LaunchShape shape{dim3(call.schedule.blocks()), dim3(32 * T::kWarps), sizeof(typename T::Shared)};
  cuda::launch<decode<T>>(shape, device, stream, call);
}

}  // namespace lkv::cuda::portable
