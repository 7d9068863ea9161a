#include "cuda/workspace/allocation.hpp"

#include <array>
#include <mutex>

#include "core/portable.hpp"
#include "cuda/workspace/workspace.hpp"
#include "gpu/lending/background.hpp"

namespace lkv::cuda {
namespace {

struct DeviceResources {
  std::once_flag made;
  cudaMemPool_t pool = nullptr;
  cudaStream_t stream = nullptr;
};

// The pool keeps no free memory: its release threshold is 0.
const DeviceResources& resources_of(const DeviceInfo& device) {
  static std::array<DeviceResources, kMaxDevices> all;
  DeviceResources& resources = all[device.index];
  std::call_once(resources.made, [&] {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location = {cudaMemLocationTypeDevice, device.index};
    check(cudaMemPoolCreate(&resources.pool, &properties), "create a memory pool for calls without a workspace");
    check(cudaStreamCreateWithFlags(&resources.stream, cudaStreamNonBlocking), "create a stream");
    gpu::Background<RelaxedCapture>::start();
  });
  return resources;
}

}  // namespace

Allocation::Allocation(size_t bytes, const DeviceInfo& device, cudaStream_t stream) : device_(device), bytes_(bytes) {
  check(cudaMallocFromPoolAsync(&memory_, bytes, resources_of(device).pool, stream), "allocate a workspace");
  try {
    zero_counters(memory_, bytes, stream);
  } catch (...) {
    cudaFreeAsync(memory_, stream);
    throw;
  }
}

// The pool returns memory to the driver when a stream is waited for.
Allocation::~Allocation() {
  try {
    const DeviceGuard guard(device_.index);
    check(cudaFreeAsync(memory_, private_stream(device_)), "free a workspace");
    check(cudaStreamSynchronize(private_stream(device_)), "free a workspace");
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a device that has failed has lost its memory too
  }
}

void zero_counters(void* workspace, size_t bytes, cudaStream_t stream) {
  check(cudaMemsetAsync(workspace, 0, min(bytes, kCounterBytes), stream), "zero a workspace's counters");
}

cudaStream_t private_stream(const DeviceInfo& device) { return resources_of(device).stream; }

}  // namespace lkv::cuda
