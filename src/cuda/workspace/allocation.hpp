// The memory of the library's own workspaces.
#pragma once

#include <cstddef>

#include "cuda/device.hpp"

namespace lkv::cuda {

// It comes from a memory pool, since cudaFree would wait for all of the device's work. Both ends of its life need a
// RelaxedCapture.
class Allocation {
 public:
  // The counters are zero for work that follows on `stream`. `device` is the current one.
  Allocation(size_t bytes, const DeviceInfo& device, cudaStream_t stream);
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  // No kernel may still be using it.
  ~Allocation();

  [[nodiscard]] void* memory() const { return memory_; }
  [[nodiscard]] size_t bytes() const { return bytes_; }
  [[nodiscard]] const DeviceInfo& device() const { return device_; }

 private:
  const DeviceInfo& device_;
  void* memory_ = nullptr;
  size_t bytes_;
};

void zero_counters(void* workspace, size_t bytes, cudaStream_t stream);

// A stream of the current device that none of the caller's work waits for, or is captured on.
cudaStream_t private_stream(const DeviceInfo& device);

}  // namespace lkv::cuda
