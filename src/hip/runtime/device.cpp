#include "hip/runtime/device.hpp"

#include <algorithm>
#include <array>
#include <mutex>

#include "core/error.hpp"

namespace lkv::hip {
namespace {

// hipDeviceProp_t would name the target, but its layout differs between releases.
DeviceInfo read_device(int index) {
  const auto attribute = [&](Attribute which) {
    int value = 0;
    check(runtime().hipDeviceGetAttribute(&value, which, index), "read a device's properties");
    return value;
  };
  std::array<char, 256> name{};
  check(runtime().hipDeviceGetName(name.data(), name.size() - 1, index), "read a device's name");
  size_t memory_bytes = 0;
  check(runtime().hipDeviceTotalMem(&memory_bytes, index), "read the size of a device's memory");
  return {.index = index,
          .target = Target{10 * attribute(Attribute::kMajorVersion) + attribute(Attribute::kMinorVersion)},
          .cu_count = attribute(Attribute::kComputeUnits),
          .l2_bytes = static_cast<size_t>(attribute(Attribute::kL2Bytes)),
          .memory_bytes = memory_bytes,
          .name = name.data()};
}

std::vector<DeviceInfo> list_devices() {
  int count = 0;
  check(runtime().hipGetDeviceCount(&count), "list the devices");
  std::vector<DeviceInfo> devices(std::min(count, kMaxDevices));
  for (int index = 0; index < std::ssize(devices); ++index) devices[index] = read_device(index);
  return devices;
}

}  // namespace

std::string describe_target(Target target) {
  return target_name(target) != nullptr ? target_name(target) : text("gfx", static_cast<int>(target), 'x');
}

const std::vector<DeviceInfo>& devices() {
  static const std::vector<DeviceInfo> all = list_devices();
  return all;
}

const DeviceInfo& device_info(int32_t index) {
  const std::vector<DeviceInfo>& all = devices();
  if (index < 0 || index >= std::ssize(all)) {
    fail(LKV_ERROR_VALUE, "the device is hip:", index, ", but this process sees only ", all.size(), " HIP device(s)");
  }
  const DeviceInfo& device = all[index];
  if (target_name(device.target) == nullptr) {
    fail(LKV_ERROR_UNSUPPORTED, "hip:", index, " (", device.name, ") is a ", describe_target(device.target),
         "; latentkv has kernels for gfx950 (MI350X, MI355X) and gfx942 (MI300X, MI325X)");
  }
  return device;
}

int32_t current_device() {
  int index = 0;
  check(runtime().hipGetDevice(&index), "find the current device");
  return index;
}

DeviceGuard::DeviceGuard(int32_t index) : device_(device_info(index)) {
  runtime().require_no_rival();
  if (previous_ != index) check(runtime().hipSetDevice(index), "select the device");
}

DeviceGuard::~DeviceGuard() {
  if (previous_ != device_.index) runtime().hipSetDevice(previous_);
}

Stream private_stream(const DeviceInfo& device) {
  static std::mutex mutex;
  static std::array<Stream, kMaxDevices> streams;
  const std::scoped_lock lock(mutex);
  Stream& stream = streams[device.index];
  if (stream == nullptr) check(runtime().hipStreamCreateWithFlags(&stream, kStreamNonBlocking), "create a stream");
  return stream;
}

void* allocate(size_t bytes) {
  void* memory = nullptr;
  check(runtime().hipMalloc(&memory, bytes), text("allocate ", bytes, " bytes").c_str());
  return memory;
}

bool is_capturing(Stream stream) {
  CaptureStatus status{};
  check(runtime().hipStreamIsCapturing(stream, &status), "ask whether the stream is capturing");
  return status != CaptureStatus::kNone;
}

void synchronize(Stream stream) { check(runtime().hipStreamSynchronize(stream), "wait for the stream"); }

void copy_to_device(void* memory, const void* host, size_t bytes, Stream stream) {
  check(runtime().hipMemcpyAsync(memory, host, bytes, CopyKind::kHostToDevice, stream), "copy to the device");
  synchronize(stream);
}

void copy_to_host(void* host, const void* memory, size_t bytes, Stream stream) {
  check(runtime().hipMemcpyAsync(host, memory, bytes, CopyKind::kDeviceToHost, stream), "copy to the host");
  synchronize(stream);
}

}  // namespace lkv::hip
