// The kernel for every GPU since Ampere, built on mma.sync and cp.async. The 16 query rows are the m of both products.
// Warps are specialized. In the block's order: value warps, score warps, producers, and one for the tile scheduler.
#pragma once

#include "cuda/decode/portable/producer.cuh"
#include "cuda/decode/portable/score.cuh"
#include "cuda/decode/portable/value.cuh"
#include "cuda/launch.hpp"
#include "cuda/ptx/control.cuh"

namespace lkv::cuda::portable {

template <class T>
__device__ __forceinline__ void init_barriers(SharedStorage<T>& shared) {
  for (int i = 0; i < kStages<T>; ++i) {
    expect_warps(shared.stage_full[i], 1);
    expect_warps(shared.stage_empty[i], kValueWarps);
  }
  for (int i = 0; i < T::kScoreGroups; ++i) {
    expect_warps(shared.weights_full[i], kScoreGroupWarps);
    expect_warps(shared.weights_empty[i], kValueWarps);
  }
  shared.work.prepare(T::kConsumerWarps + T::kProducers, T::kConsumerWarps);
}

template <class T>
__global__ __launch_bounds__(32 * T::kWarps, 1) void decode(const __grid_constant__ Call call) {
  auto& shared = *reinterpret_cast<SharedStorage<T>*>(ptx::dynamic_shared());
  const int warp = warp_index();
  prologue(call, shared.work, warp, [&] { init_barriers<T>(shared); });
#if __CUDA_ARCH__ < 900
  __syncthreads();  // without PDL this costs nothing, and sm_80's registers suffice only with it
#endif

  if (warp < T::kConsumerWarps) {
    if (warp < kValueWarps) {
      // The prologue has made these warps wait for the previous kernel (PDL), so only the others wait here.
      run_value_warp<T>(call, shared);
    } else {
      ptx::pdl_wait();
      run_score_warp<T>(call, shared, warp - kValueWarps);
    }
    // The split-KV combine, for the requests that this block shares with others.
    combine_splits<32 * T::kConsumerWarps>(call, partial_layout(call.problem), shared.work.combines,
                                           static_cast<int>(threadIdx.x), kConsumerBarrier);
    return;
  }
  ptx::pdl_wait();
  if (warp < T::kConsumerWarps + T::kProducers) {
    Producer<T>(call, shared, warp - T::kConsumerWarps).run();
  } else {
    run_tile_scheduler(call, call.schedule, shared.work);
    gpu::fill_idle_rows<Warp>(call, call.schedule);
  }
}

template <Format Id>
void launch_format(const Call& call, const DeviceInfo& device, cudaStream_t stream) {
  using T = Traits<Id>;
  static_assert(sizeof(SharedStorage<T>) <= kSharedBytes, "the block must fit every supported GPU");
  const LaunchShape shape{dim3(call.schedule.blocks()), dim3(32 * T::kWarps), sizeof(SharedStorage<T>)};
  cuda::launch<decode<T>>(shape, device, stream, call);
}

}  // namespace lkv::cuda::portable
