// The Hopper kernel for up to 32 query rows a block. It is warp-specialized: a tile passes from a producer warp to a
// score warpgroup to the value warps. docs/narrow-kernel.md has its design.
#pragma once

#include "cuda/decode/hopper_narrow/producer.cuh"
#include "cuda/decode/hopper_narrow/row_filler.cuh"
#include "cuda/decode/hopper_narrow/score.cuh"
#include "cuda/decode/hopper_narrow/value.cuh"
#include "cuda/decode/redo.cuh"
#include "cuda/launch.hpp"
#include "cuda/ptx/control.cuh"

namespace lkv::cuda::narrow {

template <class T>
__device__ __forceinline__ void prepare(typename T::Shared& shared, const typename T::Maps& maps) {
  for (int i = 0; i < T::kStages; ++i) {
    expect_warps(shared.first_issued[i], 1);
    expect_warps(shared.stage_full[i], 1);
    if (T::kExpands) expect_warps(shared.stage_empty[i], kGroupWarps);
  }
  for (int i = 0; i < T::kHandoffs; ++i) {
    expect_warps(shared.handoff_full[i], kGroupWarps);
    expect_warps(shared.handoff_empty[i], T::kValueWarps);
  }
  expect_warps(shared.query_sync, T::kScoreGroups * kGroupWarps);
  shared.work.prepare(kConsumerWarps + kProducers, kHalfWarps);
  ptx::async_proxy_fence();
  if constexpr (T::kSwizzled) prefetch_tensor_maps(maps);
}

template <int From, int To>
__device__ __forceinline__ void change_registers() {
  if constexpr (To > From) ptx::raise_registers<To>();
  if constexpr (To < From) ptx::lower_registers<To>();
}

// The split-KV combine. A block shares at most two requests with other blocks, so it has at most two combine tasks. The
// second half of the consumer warps only computes scores and so finishes first: it takes the first task, and works out
// its addresses while the value warps are still in their epilogue. The first half takes the other task.
template <class T>
__device__ __forceinline__ void run_combine_tasks(const Call& call, CombineQueue& combines, bool scorer) {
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

// With PDL, this kernel starts while its predecessor in the stream still runs. So all setup that reads no input comes
// before pdl_wait(), where it costs no time.
template <class T, Calls For>
__global__ __launch_bounds__(32 * kWarps, 1) void decode(const __grid_constant__ Call call,
                                                         const __grid_constant__ RowCopy copy,
                                                         const __grid_constant__ typename T::Maps maps) {
  if (T::kBlockScales && For == Calls::kAny && call.is_redo && !is_redo_wanted(call)) return;
  auto& shared = shared_memory<typename T::Shared>();
  const int warp = warp_index();
  const auto run_prologue = [&] { prologue<For>(call, shared.work, warp, [&] { prepare<T>(shared, maps); }, copy); };

  if (warp >= kConsumerWarps) {
    change_registers<kLaunchRegisters, kProducerRegisters>();
    const int producer = warp - kConsumerWarps;
    run_prologue();
    ptx::pdl_wait();
    if (producer < kProducers) {
      run_producer<T>(call, copy, maps, shared, producer);
    } else {
      run_tile_scheduler(call, call.schedule, shared.work);
      fill_idle_rows<T>(call, shared);
    }
    return;
  }
  if (warp < T::kValueWarps) {
    change_registers<kLaunchRegisters, T::kValueRegisters>();
    run_prologue();
    ValueConsumer<T>(call, copy, shared, warp).run();
    change_registers<T::kValueRegisters, kLaunchRegisters>();
  } else {
    change_registers<kLaunchRegisters, T::kScoreRegisters>();
    run_prologue();
    ScoreConsumer<T> scorer(call, copy, shared, warp < kHalfWarps ? warp + kGroupWarps : warp - kHalfWarps);
    ptx::pdl_wait();
    scorer.run();
    change_registers<T::kScoreRegisters, kLaunchRegisters>();
  }
  run_combine_tasks<T>(call, shared.work.combines, warp >= kHalfWarps);
}

template <class T, Calls For = Calls::kAny>
void launch_with(const Call& call, const DeviceInfo& device, cudaStream_t stream) {
  const LaunchShape shape{dim3(call.schedule.blocks()), dim3(32 * kWarps), sizeof(typename T::Shared)};
  typename T::Maps maps;
  if constexpr (T::kSwizzled) maps = tensor_maps_of(call.problem);
  cuda::launch<decode<T, For>>(shape, device, stream, call, row_copy<T>(call.problem, maps), maps);
}

// The kernel table has already refused the shapes that have no instantiation here.
template <Format Id>
void launch(const Call& call, const DeviceInfo& device, cudaStream_t stream) {
  const bool is_usual_step = is_usual(call) && !call.is_redo;
  if constexpr (takes_256_columns(format_row(Id))) {
    if (call.problem.cache.latent_dim == 256) return launch_with<Traits<Id, 16, 256>>(call, device, stream);
  }
  if constexpr (takes_32_rows(format_row(Id))) {
    if (call.schedule.block_rows == 32) {
      if (is_usual_step) return launch_with<Traits<Id, 32, 512>, Calls::kUsual>(call, device, stream);
      return launch_with<Traits<Id, 32, 512>>(call, device, stream);
    }
  }
  if (is_usual_step) return launch_with<Traits<Id, 16, 512>, Calls::kUsual>(call, device, stream);
  launch_with<Traits<Id, 16, 512>>(call, device, stream);
}

}  // namespace lkv::cuda::narrow
