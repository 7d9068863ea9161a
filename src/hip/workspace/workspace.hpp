// Scratch memory for calls that bring none.
#pragma once

#include <cstddef>

#include "gpu/lending/user.hpp"
#include "gpu/workspace.hpp"
#include "hip/runtime/device.hpp"

namespace lkv::hip {

using gpu::kCounterBytes;
using gpu::kMaxWorkspaceBytes;

// For a stream that runs its work, and for one that captures it into a graph.
void lend_to_stream(size_t bytes, const DeviceInfo& device, Stream stream, const gpu::WorkspaceUser& use);
void lend_to_graph(size_t bytes, const DeviceInfo& device, Stream stream, const gpu::WorkspaceUser& use);

// Lends `use` a workspace that nothing which may overlap its kernels has. It may hold anything: no AMD kernel reads
// what its own call hasn't written. `device` is the current one.
inline void with_own_workspace(size_t bytes, const DeviceInfo& device, Stream stream, const gpu::WorkspaceUser& use) {
  (is_capturing(stream) ? lend_to_graph : lend_to_stream)(bytes, device, stream, use);
}

}  // namespace lkv::hip
