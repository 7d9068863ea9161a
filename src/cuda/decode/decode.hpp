// The decode kernels, as the back end sees them.
#pragma once

#include <cstddef>

#include "core/backend.hpp"
#include "cuda/device.hpp"

namespace lkv::cuda {

// These two look at shapes alone. The size includes kCounterBytes.
KernelChoice explain_decode(const DecodeJob& job, const DeviceInfo& device);
size_t decode_workspace_size(const DecodeJob& job, const DeviceInfo& device);

// `device` is the current one. Without a workspace, the call takes the library's own.
void launch_decode(const DecodeJob& job, const DeviceInfo& device, void* workspace, cudaStream_t stream);

}  // namespace lkv::cuda
