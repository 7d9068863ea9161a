#include "cuda/device.hpp"

#include <algorithm>
#include <vector>

#include "core/error.hpp"

namespace lkv::cuda {
namespace {

std::vector<DeviceInfo> list_devices() {
  int count = 0;
  check(cudaGetDeviceCount(&count), "list the devices");
  std::vector<DeviceInfo> devices;
  for (int index = 0; index < std::min(count, kMaxDevices); ++index) {
    cudaDeviceProp found{};
    check(cudaGetDeviceProperties(&found, index), "read a device's properties");
    devices.push_back({.index = index,
                       .capability = 10 * found.major + found.minor,
                       .sm_count = found.multiProcessorCount,
                       .shared_per_block = found.sharedMemPerBlockOptin,
                       .l2_bytes = static_cast<size_t>(found.l2CacheSize),
                       .memory_bytes = found.totalGlobalMem,
                       .name = found.name});
  }
  return devices;
}

}  // namespace

const std::vector<DeviceInfo>& devices() {
  static const std::vector<DeviceInfo> all = list_devices();
  return all;
}

const DeviceInfo& device_info(int32_t index) {
  const std::vector<DeviceInfo>& all = devices();
  if (index < 0 || index >= std::ssize(all)) {
    fail(LKV_ERROR_VALUE, "the device is cuda:", index, ", but this process sees only ", all.size(), " CUDA device(s)");
  }
  return all[index];
}

void fail_with(cudaError_t error, const char* action) {
  cudaGetLastError();  // or a later call would report it again
  fail(LKV_ERROR_DEVICE, "CUDA could not ", action, ": ", cudaGetErrorString(error));
}

void* driver_function(const char* name) {
  constexpr unsigned kInterfaceVersion = 12030;
  void* function = nullptr;
  cudaDriverEntryPointQueryResult result{};
  check(cudaGetDriverEntryPointByVersion(name, &function, kInterfaceVersion, cudaEnableDefault, &result),
        "load the driver");
  if (result != cudaDriverEntryPointSuccess) fail(LKV_ERROR_DEVICE, "the CUDA driver is too old: it lacks ", name);
  return function;
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(stream, &status), "ask whether the stream is capturing");
  return status != cudaStreamCaptureStatusNone;
}

// Restoring a device by its number would create a context on device 0 in a thread that had none, at the cost of
// hundreds of megabytes there. So the guard restores the context itself.
DeviceGuard::DeviceGuard(int32_t index) : device_(device_info(index)) {
  static const auto get_context = reinterpret_cast<decltype(&cuCtxGetCurrent)>(driver_function("cuCtxGetCurrent"));
  static const auto set_context = reinterpret_cast<decltype(&cuCtxSetCurrent)>(driver_function("cuCtxSetCurrent"));
  int current = -1;
  if (get_context(&previous_) == CUDA_SUCCESS && previous_ != nullptr) {
    check(cudaGetDevice(&current), "find the current device");
  }
  if (current == index) return;
  check(cudaSetDevice(index), "select the device");
  restore_ = set_context;
}

DeviceGuard::~DeviceGuard() {
  if (restore_ != nullptr) restore_(previous_);
}

}  // namespace lkv::cuda
