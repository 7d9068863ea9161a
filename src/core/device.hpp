// The devices of the C ABI: a kind, and an index among those of that kind.
#pragma once

#include <array>
#include <string>

#include "core/error.hpp"
#include "latentkv/latentkv.h"

namespace lkv {

struct DeviceKind {
  int32_t type;
  const char* prefix;  // as in "cuda:0"
  const char* name;
  // A GPU's memory is out of the host's reach, so values in it are checked only on request. Its kernels need aligned
  // rows and strides that aren't negative.
  bool is_gpu;
};

// In the order of lkv_device's types.
inline constexpr auto kDeviceKinds = std::to_array<DeviceKind>({
    {LKV_DEVICE_CPU, "cpu", "the CPU", false},
    {LKV_DEVICE_CUDA, "cuda", "CUDA", true},
    {LKV_DEVICE_HIP, "hip", "HIP", true},
});

inline bool is_known(lkv_device device) {
  return device.type >= 0 && device.type < std::ssize(kDeviceKinds) &&
         (device.index >= 0 || !kDeviceKinds[device.type].is_gpu);
}

// The kind whose back end and rules a call on this known device gets. Only test builds make it another than its own.
const DeviceKind& serving_kind(lkv_device device);

inline std::string device_name(lkv_device device) {
  if (device.type < 0 || device.type >= std::ssize(kDeviceKinds)) return text("a device of unknown type ", device.type);
  const DeviceKind& kind = kDeviceKinds[device.type];
  return kind.is_gpu ? text(kind.prefix, ':', device.index) : kind.prefix;
}

}  // namespace lkv
