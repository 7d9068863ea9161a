// How every kernel is launched.
#pragma once

#include <atomic>
#include <cstdint>

#include "cuda/device.hpp"

namespace lkv::cuda {

struct LaunchShape {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
};

enum class KernelState : uint8_t { kNew, kSerial, kDependent };

// Loads a kernel, and allows it all the shared memory there is.
inline KernelState prepare_kernel(const void* kernel, const DeviceInfo& device) {
  const RelaxedCapture relaxed;
  cudaFuncAttributes found{};
  check(cudaFuncGetAttributes(&found, kernel), "load a kernel for this device");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(device.shared_per_block - found.sharedSizeBytes)),
        "give a kernel its shared memory");
  // The code decides, not the device: what the driver compiles from compute_80 PTX can't wait for the previous kernel.
  return found.ptxVersion >= 90 ? KernelState::kDependent : KernelState::kSerial;
}

// From sm_90 this may be a programmatic dependent launch (PDL): the kernel may start while the stream's previous one
// still runs, so each of its blocks must call ptx::pdl_wait before it touches global memory. `device` is the current
// one.
template <auto Kernel, class... Arguments>
void launch(const LaunchShape& shape, const DeviceInfo& device, cudaStream_t stream, const Arguments&... arguments) {
  static std::atomic<KernelState> states[kMaxDevices];
  KernelState state = states[device.index].load(std::memory_order_acquire);
  if (state == KernelState::kNew) {
    state = prepare_kernel(reinterpret_cast<const void*>(Kernel), device);
    states[device.index].store(state, std::memory_order_release);
  }

  cudaLaunchAttribute dependent{};
  dependent.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  dependent.val.programmaticStreamSerializationAllowed = 1;
  const unsigned attributes = state == KernelState::kDependent && allows_dependent_launch(stream) ? 1 : 0;
  const cudaLaunchConfig_t config{shape.blocks, shape.threads, shape.shared_bytes, stream, &dependent, attributes};
  check(cudaLaunchKernelEx(&config, Kernel, arguments...), "launch a kernel");
}

}  // namespace lkv::cuda
