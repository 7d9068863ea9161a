// The indexer's kernels, each for one chunk of query tokens.
#pragma once

#include "cuda/device.hpp"
#include "gpu/index/arguments.hpp"

namespace lkv::cuda::indexer {

using gpu::IndexArguments;

void launch_hopper_scores(const IndexArguments& arguments, const DeviceInfo& device, cudaStream_t stream);
void launch_portable_scores(const IndexArguments& arguments, const DeviceInfo& device, cudaStream_t stream);
void launch_selection(const IndexArguments& arguments, const DeviceInfo& device, cudaStream_t stream);

}  // namespace lkv::cuda::indexer
