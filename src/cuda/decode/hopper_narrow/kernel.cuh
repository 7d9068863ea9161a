// The Hopper kernel for up to 32 query rows a block. Tokens lie on the 64-row side of both products, so 16 heads waste
// nothing. A tile passes from a producer warp to the score warps to the value warps.
#pragma once

#include "cuda/decode/hopper_narrow/producer.cuh"
#include "cuda/decode/hopper_narrow/score.cuh"
#include "cuda/decode/hopper_narrow/value.cuh"
#include "cuda/launch.hpp"
#include "cuda/ptx/control.cuh"

namespace lkv::cuda::narrow {

template <class T>
__device__ __forceinline__ void prepare(typename T::Shared& shared) {
  for (int i = 0; i < T::kStages; ++i) {
    expect_warps(shared.first_asked[i], 1);
    expect_warps(shared.loaded[i], 1);
    if (T::kExpands) expect_warps(shared.scored[i], kGroupWarps);
  }
  for (int i = 0; i < T::kHandoffs; ++i) {
    expect_warps(shared.weighed[i], kGroupWarps);
    expect_warps(shared.used[i], T::kValueWarps);
  }
  expect_warps(shared.scorers_met, T::kScoreGroups * kGroupWarps);
  shared.work.prepare(kWorkerWarps + kProducers, kHalfWarps);
  ptx::async_proxy_fence();
}

template <int From, int To>
__device__ __forceinline__ void change_registers() {
  if constexpr (To > From) ptx::raise_registers<To>();
  if constexpr (To < From) ptx::lower_registers<To>();
}

// The workers' second half, all score warps, finish first. So they take the first merge and have its addresses ready.
// The first half takes the other.
template <class T>
__device__ __forceinline__ void combine_share(const Call& call, CombineQueue& combines, bool scorer) {
  const int count = combines.wait_for_count();
  if (count == 0) return;
  const int thread = static_cast<int>(threadIdx.x % kHalfThreads);
  if (!scorer) ptx::barrier_arrive(kWrittenBarrier, 2 * kHalfThreads);
  if (!scorer && count == 1) return;
  const uint32_t barrier = scorer ? kScoreBarrier : kValueBarrier;
  run_combine_task<kHalfThreads>(
      call, T::kPartial, combines, scorer ? 0 : 1, thread, barrier, [&](const SplitBarrier& split_barrier) {
        ptx::barrier_sync(scorer ? kWrittenBarrier : kValueBarrier, scorer ? 2 * kHalfThreads : kHalfThreads);
        if (thread == 0) split_barrier.arrive();
      });
}

// All that needs no input is done before the wait for the previous kernel, where it is free.
template <class T>
__global__ __launch_bounds__(32 * kWarps, 1) void decode(const __grid_constant__ Call call,
                                                         const __grid_constant__ RowCopy copy) {
  auto& shared = shared_memory<typename T::Shared>();
  const int warp = warp_index();
  const auto open = [&] { prologue(call, shared.work, warp, [&] { prepare<T>(shared); }, copy); };

  if (warp >= kWorkerWarps) {
    change_registers<kLaunchRegisters, kProducerRegisters>();
    const int producer = warp - kWorkerWarps;
    open();
    ptx::pdl_wait();
    if (producer < kProducers) {
      Producer<T>(call, copy, shared, producer).run();
    } else {
      run_tile_scheduler(call, shared.work);
      gpu::fill_idle_rows<Warp>(call);
    }
    return;
  }
  if (warp < T::kValueWarps) {
    change_registers<kLaunchRegisters, T::kValueRegisters>();
    open();
    ValueConsumer<T>(call, copy, shared, warp).run();
    change_registers<T::kValueRegisters, kLaunchRegisters>();
  } else {
    change_registers<kLaunchRegisters, T::kScoreRegisters>();
    open();
    ScoreConsumer<T> scorer(call, copy, shared, warp < kHalfWarps ? warp + kGroupWarps : warp - kHalfWarps);
    ptx::pdl_wait();
    scorer.run();
    change_registers<T::kScoreRegisters, kLaunchRegisters>();
  }
  combine_share<T>(call, shared.work.combines, warp >= kHalfWarps);
}

template <class T>
void launch_with(const Call& call, const DeviceInfo& device, cudaStream_t stream) {
  const LaunchShape shape{dim3(call.schedule.blocks()), dim3(32 * kWarps), sizeof(typename T::Shared)};
  cuda::launch<decode<T>>(shape, device, stream, call, row_copy<T>(call.problem));
}

// The kernel table has kept away the shapes that are not instantiated.
template <Format Id>
void launch(const Call& call, const DeviceInfo& device, cudaStream_t stream) {
  if constexpr (takes_256_columns(format_row(Id))) {
    if (call.problem.cache.latent_dim == 256) return launch_with<Traits<Id, 16, 256>>(call, device, stream);
  }
  if constexpr (takes_32_rows(format_row(Id))) {
    if (call.schedule.block_rows == 32) return launch_with<Traits<Id, 32, 512>>(call, device, stream);
  }
  launch_with<Traits<Id, 16, 512>>(call, device, stream);
}

}  // namespace lkv::cuda::narrow
