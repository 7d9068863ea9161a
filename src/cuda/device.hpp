// CUDA devices: their properties, the calling thread's current one, and their errors.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace lkv::cuda {

constexpr int kMaxDevices = 64;

struct DeviceInfo {
  int32_t index = 0;
  int32_t capability = 0;  // 90 for 9.0
  int32_t sm_count = 0;
  size_t shared_per_block = 0;  // the most that a kernel may ask for
  size_t l2_bytes = 0;
  size_t memory_bytes = 0;
  std::string name;
};

// These ask the driver once.
const std::vector<DeviceInfo>& devices();
const DeviceInfo& device_info(int32_t index);

[[noreturn]] void fail_with(cudaError_t error, const char* action);

// `action` completes "CUDA could not ...".
inline void check(cudaError_t error, const char* action) {
  if (error != cudaSuccess) fail_with(error, action);
}

// A function of the driver API. Finding it at run time is what lets the library load where there is no driver.
void* driver_function(const char* name);

bool is_capturing(cudaStream_t stream);

// Driver 580 can hang the device if a stream is destroyed while dependent launches are queued on it, whatever their
// kernels do. That can't happen to those in a graph, or on the default stream.
inline bool allows_dependent_launch(cudaStream_t stream) { return stream == nullptr || is_capturing(stream); }

// Makes a device current, and afterwards leaves the thread as it was.
class DeviceGuard {
 public:
  explicit DeviceGuard(int32_t index);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

  [[nodiscard]] const DeviceInfo& device() const { return device_; }

 private:
  const DeviceInfo& device_;
  CUcontext previous_ = nullptr;
  decltype(&cuCtxSetCurrent) restore_ = nullptr;  // null where the device was current already
};

// While it lives, this thread may allocate and wait even though a graph is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { check(cudaThreadExchangeStreamCaptureMode(&mode_), "relax the capture mode"); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace lkv::cuda
