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
  unsigned cluster_blocks = 0;  // along x. 0: no clusters
};

enum class KernelState : uint8_t { kNew, kSerial, kDependent };

// Loads a kernel, and allows it all the shared memory there is.
inline KernelState prepare_kernel(const void* kernel, const LaunchShape& shape, const DeviceInfo& device) {
  const RelaxedCapture relaxed;
  cudaFuncAttributes found{};
  check(cudaFuncGetAttributes(&found, kernel), "load a kernel for this device");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(device.shared_per_block - found.sharedSizeBytes)),
        "give a kernel its shared memory");
  if (shape.cluster_blocks > 0) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1), "allow large clusters");
  }
  // The code decides, not the device: what the driver compiles from compute_80 PTX can't wait for the previous kernel.
  return found.ptxVersion >= 90 ? KernelState::kDependent : KernelState::kSerial;
}

inline cudaLaunchAttribute cluster_attribute(unsigned blocks) {
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {blocks, 1, 1};
  return cluster;
}

// From sm_90 this may be a programmatic dependent launch (PDL): the kernel may start while the stream's previous one
// still runs, so each of its blocks must call ptx::pdl_wait before it touches global memory. `device` is the current
// one.
template <auto Kernel, class... Arguments>
void launch(const LaunchShape& shape, const DeviceInfo& device, cudaStream_t stream, const Arguments&... arguments) {
  static std::atomic<KernelState> states[kMaxDevices];
  KernelState state = states[device.index].load(std::memory_order_acquire);
  if (state == KernelState::kNew) {
    state = prepare_kernel(reinterpret_cast<const void*>(Kernel), shape, device);
    states[device.index].store(state, std::memory_order_release);
  }

  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (state == KernelState::kDependent && allows_dependent_launch(stream)) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster_blocks > 0) attributes[count++] = cluster_attribute(shape.cluster_blocks);
  const cudaLaunchConfig_t config{shape.blocks, shape.threads, shape.shared_bytes, stream, attributes, count};
  check(cudaLaunchKernelEx(&config, Kernel, arguments...), "launch a kernel");
}

}  // namespace lkv::cuda
