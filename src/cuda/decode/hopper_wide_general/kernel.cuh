// The wide kernel, with a producer for the formats of fixed widths and for two caches. Once a tile is dequantized, the
// products can't tell where it came from.
#pragma once

#include "cuda/decode/hopper_wide/kernel.cuh"
#include "cuda/decode/hopper_wide_general/producer.cuh"

namespace lkv::cuda::wide {

struct GeneralTraits {
  static constexpr bool kQuantized = true;
  static constexpr bool kResiduals = false;
  static constexpr Element kOperand = Element::kBf16;
};

template <Format First, Format Second>
__global__ __launch_bounds__(32 * kWarps, 1) void decode_formats(const __grid_constant__ general::Arguments arguments) {
  auto& shared = shared_memory<Shared>();
  const Call& call = arguments.calls[0];
  const int warp = warp_index();
  prologue(
      call, arguments.schedule, shared.work, warp, [&] { prepare(shared, {}); }, arguments.calls[1],
      arguments.schedule);
  run_roles<GeneralTraits, GeneralProducer<First, Second>>(call, arguments.schedule, arguments, shared, warp);
}

template <Format First, Format Second>
void launch_formats(const general::Arguments& arguments, const DeviceInfo& device, cudaStream_t stream) {
  const LaunchShape shape{dim3(arguments.schedule.blocks()), dim3(32 * kWarps), sizeof(Shared)};
  cuda::launch<decode_formats<First, Second>>(shape, device, stream, arguments);
}

}  // namespace lkv::cuda::wide
