#pragma once

#include "cuda/decode/call.hpp"
#include "cuda/device.hpp"

namespace lkv::cuda {

void launch_merge_invariant(const Call& call, const DeviceInfo& device, cudaStream_t stream);

}  // namespace lkv::cuda
