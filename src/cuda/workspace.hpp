// Scratch memory for calls that bring none.
#pragma once

#include <cstddef>

#include "cuda/device.hpp"

namespace lkv::cuda {

// Every workspace starts with this many bytes of counters, which are zero between calls. The rest may hold anything.
constexpr size_t kCounterBytes = size_t{64} << 10;

// The library's workspace for a device and stream. `bytes` includes the counters. `device` is the current one.
void* own_workspace(size_t bytes, const DeviceInfo& device, cudaStream_t stream);

}  // namespace lkv::cuda
