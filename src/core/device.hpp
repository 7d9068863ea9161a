// The devices of the C ABI.
#pragma once

#include <string>

#include "core/error.hpp"
#include "latentkv/latentkv.h"

namespace lkv {

// Every choice between the CPU's back end and rules and CUDA's is made here.
bool runs_on_cuda(lkv_device device);

inline std::string device_name(lkv_device device) {
  if (device.type == LKV_DEVICE_CPU) return "cpu";
  return device.type == LKV_DEVICE_CUDA ? text("cuda:", device.index) : text("a device of unknown type ", device.type);
}

}  // namespace lkv
