#include "cuda/workspace/allocation.hpp"

#include <unistd.h>

#include <array>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "core/portable.hpp"
#include "cuda/workspace/workspace.hpp"

namespace lkv::cuda {
namespace {

// The CUDA runtime must not be called while it shuts down.
struct ExitGate {
  std::mutex mutex;
  bool closed = false;
  pid_t process = getpid();
};

// First called after the runtime has started, so the gate closes before the runtime's own exit handler runs.
ExitGate& exit_gate() {
  static auto* const gate = new ExitGate;
  [[maybe_unused]] static const int registered = std::atexit([] {
    if (gate->process != getpid()) return;  // a forked child has none of the threads, but may have their lock
    const std::scoped_lock lock(gate->mutex);
    gate->closed = true;
  });
  return *gate;
}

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
    exit_gate();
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

void run_in_background(std::chrono::milliseconds delay, std::function<void()> chore) {
  std::thread([delay, chore = std::move(chore)] {
    std::this_thread::sleep_for(delay);
    ExitGate& gate = exit_gate();
    const std::scoped_lock lock(gate.mutex);
    if (gate.closed) return;
    try {
      const RelaxedCapture relaxed;
      chore();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller's next call reports a failed device
    }
  }).detach();
}

}  // namespace lkv::cuda
