// Scratch memory for calls that bring none.
#pragma once

#include <cstddef>
#include <mutex>

#include "cuda/device.hpp"

namespace lkv::cuda {

// Every workspace starts with this many bytes of counters, which are zero between calls. The rest may hold anything.
constexpr size_t kCounterBytes = size_t{64} << 10;

// The library's workspace for a device and stream. Hold it until all of a call's kernels are launched, so that another
// host thread's don't come between them.
struct OwnWorkspace {
  std::unique_lock<std::mutex> lock;
  void* memory;
};

// `bytes` includes the counters. `device` is the current one.
OwnWorkspace own_workspace(size_t bytes, const DeviceInfo& device, cudaStream_t stream);

}  // namespace lkv::cuda
