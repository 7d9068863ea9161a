// AMD devices: their properties, the calling thread's current one, and their memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "hip/runtime/api.hpp"

namespace lkv::hip {

constexpr int kMaxDevices = 64;

// The numbers are ten times the architecture's major version, plus its minor one. A device may have any other.
enum class Target : int32_t { kGfx942 = 94, kGfx950 = 95 };

// Null for a target that has no kernels.
constexpr const char* target_name(Target target) {
  if (target == Target::kGfx950) return "gfx950";
  return target == Target::kGfx942 ? "gfx942" : nullptr;
}

// Its name, or for one without kernels, its family's: "gfx90x".
std::string describe_target(Target target);

struct DeviceInfo {
  int32_t index = 0;
  Target target = Target::kGfx950;
  int32_t cu_count = 0;
  size_t l2_bytes = 0;  // of one die
  size_t memory_bytes = 0;
  std::string name;
};

// These ask the runtime once. device_info refuses a device whose target has no kernels.
const std::vector<DeviceInfo>& devices();
const DeviceInfo& device_info(int32_t index);

int32_t current_device();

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
  int32_t previous_ = current_device();
};

// While it lives, this thread may allocate and wait even though a graph is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { check(runtime().hipThreadExchangeStreamCaptureMode(&mode_), "relax the capture mode"); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { runtime_.hipThreadExchangeStreamCaptureMode(&mode_); }

 private:
  const Runtime& runtime_ = runtime();
  CaptureMode mode_ = CaptureMode::kRelaxed;
};

// A stream of the current device that none of the caller's work waits for, or is captured on.
Stream private_stream(const DeviceInfo& device);

// On the current device. It needs a RelaxedCapture, as hipFree does.
void* allocate(size_t bytes);

bool is_capturing(Stream stream);
void synchronize(Stream stream);

// These follow the stream's earlier work, and wait.
void copy_to_device(void* memory, const void* host, size_t bytes, Stream stream);
void copy_to_host(void* host, const void* memory, size_t bytes, Stream stream);

}  // namespace lkv::hip
