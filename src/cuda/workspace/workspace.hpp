// Scratch memory for calls that bring none.
#pragma once

#include <cstddef>

#include "cuda/device.hpp"
#include "gpu/lending/user.hpp"
#include "gpu/workspace.hpp"

namespace lkv::cuda {

using gpu::kCounterBytes;
using gpu::kMaxWorkspaceBytes;
using gpu::WorkspaceUser;

// Lends `use` a workspace that nothing which may overlap its kernels has. `bytes` includes the counters. `device` is
// the current one.
void with_own_workspace(size_t bytes, const DeviceInfo& device, cudaStream_t stream, const WorkspaceUser& use);

// Its two cases: a stream that runs its work, and one that captures it into a graph.
void lend_to_stream(size_t bytes, const DeviceInfo& device, cudaStream_t stream, const WorkspaceUser& use);
void lend_to_graph(size_t bytes, const DeviceInfo& device, cudaStream_t stream, const WorkspaceUser& use);

// Returns once the counters of newly allocated memory are zero for every stream.
void prepare_workspace(void* memory, size_t bytes, const DeviceInfo& device, cudaStream_t stream);

}  // namespace lkv::cuda
