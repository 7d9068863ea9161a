// The indexer's calls. `device` is the current one.
#pragma once

#include <cstddef>

#include "core/jobs.hpp"
#include "hip/runtime/device.hpp"

namespace lkv::hip {

size_t index_workspace_size(const IndexJob& job);
void launch_index(const IndexJob& job, const DeviceInfo& device, void* workspace, Stream stream);

}  // namespace lkv::hip
