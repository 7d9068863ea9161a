// How every kernel is launched.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "hip/runtime/device.hpp"

namespace lkv::hip {

struct KernelName {
  std::string_view source;  // as in CodeObject
  std::string_view name;
};

struct LaunchShape {
  uint32_t blocks = 1;
  uint32_t threads = 1;
};

void launch_with_bytes(KernelName kernel, LaunchShape shape, const DeviceInfo& device, Stream stream,
                       const void* arguments, size_t bytes);

// `arguments` is the kernel's one parameter, and `device` the current one. A source's code is loaded on first use.
template <class Arguments>
  requires std::is_trivially_copyable_v<Arguments>
void launch(KernelName kernel, LaunchShape shape, const DeviceInfo& device, Stream stream, const Arguments& arguments) {
  launch_with_bytes(kernel, shape, device, stream, &arguments, sizeof arguments);
}

}  // namespace lkv::hip
