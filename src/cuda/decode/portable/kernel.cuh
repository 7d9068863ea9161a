// The kernel for every GPU since Ampere: mma.sync and cp.async, with 16 query rows on the 16-row side of both products.
#pragma once

#include "cuda/decode/portable/attend.cuh"
#include "cuda/decode/portable/load.cuh"
#include "cuda/launch.hpp"
#include "cuda/ptx/control.cuh"

namespace lkv::cuda::portable {

template <class T>
__device__ __forceinline__ void prepare(typename T::Shared& shared) {
  if (threadIdx.x != 0) return;
  for (int i = 0; i < T::kStages; ++i) {
    ptx::mbarrier_init(ptx::shared_address(&shared.stages[i].loaded), kLoadArrivals);
  }
  shared.plan.prepare(kWorkerWarps + T::kStages);
}

template <class T>
__global__ __launch_bounds__(32 * kWarps, 1) void decode(const __grid_constant__ Call call) {
  auto& shared = *reinterpret_cast<typename T::Shared*>(ptx::dynamic_shared());
  const int warp = warp_index();
  prepare<T>(shared);
  touch_arguments(call, shared.plan);
  __syncthreads();
  ptx::launch_dependents();

  if (warp < kWorkerWarps) {
    plan_first_piece<kWorkerWarps>(call, shared.plan, kPlanBarrier);
    Attention<T>(call, shared, warp).run();
    merge_splits<kWorkerThreads>(call, partial_layout(call.problem), shared.plan.duties, static_cast<int>(threadIdx.x),
                                 kWorkerBarrier);
    return;
  }
  ptx::wait_for_previous_kernel();
  if (warp < kWorkerWarps + T::kStages) {
    Loader<T>(call, shared, warp - kWorkerWarps).run();
  } else if (warp == kWarps - 1) {
    queue_pieces(call, shared.plan);
    fill_idle_rows(call);
  }
}

template <class CacheFormat>
void launch_format(const Call& call, const DeviceInfo& device, cudaStream_t stream) {
  using T = Traits<CacheFormat>;
  const LaunchShape shape{dim3(call.schedule.blocks()), dim3(32 * kWarps), sizeof(typename T::Shared)};
  cuda::launch<decode<T>>(shape, device, stream, call);
}

}  // namespace lkv::cuda::portable
