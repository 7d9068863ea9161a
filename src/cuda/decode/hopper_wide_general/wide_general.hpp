// The wide kernel with a producer for the formats of fixed widths and for two caches, as the host sees it.
#pragma once

#include "cuda/decode/general/general.hpp"

namespace lkv::cuda::wide {

// Why it can't take this call, or null.
const char* general_obstacle(const DecodeJob& job);

void launch_general(const DecodeJob& job, const Call& call, const DeviceInfo& device, cudaStream_t stream);

// For caches in either of two formats. Each pair is instantiated in a file of its own, so that they compile in
// parallel.
template <Format First, Format Second>
void launch_formats(const general::Arguments& arguments, const DeviceInfo& device, cudaStream_t stream);

}  // namespace lkv::cuda::wide
