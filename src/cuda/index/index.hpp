// The indexer's calls. `device` is the current one. docs/indexer.md has the kernels' design.
#pragma once

#include <cstddef>

#include "core/jobs.hpp"
#include "cuda/device.hpp"

namespace lkv::cuda {

size_t index_workspace_size(const IndexJob& job);
void launch_index(const IndexJob& job, const DeviceInfo& device, void* workspace, cudaStream_t stream);

}  // namespace lkv::cuda
