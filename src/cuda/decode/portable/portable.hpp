// The kernel for every GPU since Ampere, as the host sees it.
#pragma once

#include "cuda/decode/kernel_inputs.hpp"

namespace lkv::cuda::portable {

constexpr int kLeastCapability = 80;
constexpr int kRows = 16;  // query rows that a block takes

void launch(const Call& call, const DeviceInfo& device, cudaStream_t stream);

}  // namespace lkv::cuda::portable
