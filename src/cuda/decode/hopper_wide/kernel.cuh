// The Hopper kernel for many query rows. A block takes 64 of them, as the M side of both products. Each stage passes
// from the value warps as producers, to the score warps, which turn it into softmax weights, and back to the value
// warps as consumers, which multiply the weights with the tile.
#pragma once

#include "cuda/decode/hopper_wide/score.cuh"
#include "cuda/decode/hopper_wide/value.cuh"
#include "cuda/launch.hpp"
#include "cuda/ptx/control.cuh"

namespace lkv::cuda::wide {

// This reads no input, so with PDL it runs while the previous kernel in the stream is still ending.
__device__ __forceinline__ void prepare(Shared& shared, const TensorMaps& tensor_maps) {
  for (int i = 0; i < kStages; ++i) {
    expect_warps(shared.full[i], kValueWarps);
    ptx::mbarrier_init(ptx::shared_address(&shared.score_started[i]), kScoreWarps);
    expect_warps(shared.scored[i], kScoreWarps);
  }
  for (uint64_t& barrier : shared.landed) expect_warps(barrier, 1);
  shared.work.prepare(kWarps, kWarps);
  ptx::async_proxy_fence();
  prefetch_tensor_maps(tensor_maps);
}

// All that follows the prologue.
template <class T, class OwnProducer>
__device__ __forceinline__ void run_roles(const Call& call, const auto& schedule, const auto& for_producer,
                                          Shared& shared, int warp) {
  __syncthreads();  // ptxas uses uniform registers only where it knows that a warp has converged
  // ptxas puts the `else` first, so the value warps' code, which starts the loads, lies where a launch prefetches it.
  if (warp >= kValueWarps) {
    ptx::raise_registers<kScoreRegisters>();
    ScoreConsumer<T>(call, shared, warp - kValueWarps).run(schedule);
  } else {
    ptx::lower_registers<kValueRegisters>();
    ValueConsumer<T, OwnProducer>(call, for_producer, shared, warp).run();
  }
  combine_splits<32 * kWarps>(call, partial_layout(), shared.work.combines, static_cast<int>(thread_number()),
                              kMergeBarrier);
}

template <class T, Calls For = Calls::kAny>
__global__ __launch_bounds__(32 * kWarps, 1) void decode(const __grid_constant__ Call call,
                                                         const __grid_constant__ TensorMaps tensor_maps) {
  auto& shared = shared_memory<Shared>();
  const int warp = warp_index();
  prologue<For>(call, shared.work, warp, [&] { prepare(shared, tensor_maps); }, tensor_maps);
  run_roles<T, Producer<T>>(call, call.schedule, tensor_maps, shared, warp);
}

template <Format Id>
void launch(const Call& call, const DeviceInfo& device, cudaStream_t stream) {
  const LaunchShape shape{dim3(call.schedule.blocks()), dim3(32 * kWarps), sizeof(Shared)};
  const TensorMaps maps = tensor_maps_of(call.problem);
  if constexpr (FormatTraits<Id>::kQuantized) {
    if (call.problem.q_type == Scalar::kFp16) {
      return cuda::launch<decode<Traits<Id, Element::kF16>>>(shape, device, stream, call, maps);
    }
  }
  if (is_usual(call)) return cuda::launch<decode<Traits<Id>, Calls::kUsual>>(shape, device, stream, call, maps);
  cuda::launch<decode<Traits<Id>>>(shape, device, stream, call, maps);
}

}  // namespace lkv::cuda::wide
