// The wide kernel, with a producer for the formats of fixed widths and for two caches. Once a tile is dequantized, the
// products can't tell where it came from.
#pragma once

#include "cuda/decode/hopper_wide/kernel.cuh"
#include "cuda/decode/hopper_wide_general/producer.cuh"

namespace lkv::cuda::wide {

template <Format First, Format Second>
struct GeneralTraits {
  static_assert(FixedRows<First>::kLiftExponent == FixedRows<Second>::kLiftExponent);
  static constexpr float kLift = 1 << FixedRows<First>::kLiftExponent;
  static constexpr bool kQuantized = true;
  static constexpr bool kResiduals = false;
  static constexpr bool kChecksRange = false;
  static constexpr Element kOperand = Element::kBf16;
};

template <Format First, Format Second, Calls For>
__global__ __launch_bounds__(32 * kWarps, 1) void decode_formats(const __grid_constant__ general::Arguments arguments) {
  auto& shared = shared_memory<Shared>();
  const Call& call = arguments.calls[0];
  const int warp = warp_index();
  prologue<For>(
      call, arguments.schedule, shared.work, warp, [&] { prepare(shared, {}); }, arguments.calls[1],
      arguments.schedule);
  run_roles<GeneralTraits<First, Second>, GeneralProducer<First, Second>>(call, arguments.schedule, arguments, shared,
                                                                          warp);
}

template <Format First, Format Second>
void launch_formats(const general::Arguments& arguments, const DeviceInfo& device, cudaStream_t stream) {
  const LaunchShape shape{dim3(arguments.schedule.blocks()), dim3(32 * kWarps), sizeof(Shared)};
  if (is_usual<TrimmedSchedule>(arguments.calls[0])) {
    return cuda::launch<decode_formats<First, Second, Calls::kUsual>>(shape, device, stream, arguments);
  }
  cuda::launch<decode_formats<First, Second, Calls::kAny>>(shape, device, stream, arguments);
}

}  // namespace lkv::cuda::wide
