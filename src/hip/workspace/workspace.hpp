// Scratch memory for calls that bring none.
#pragma once

#include <cstddef>

#include "gpu/lending/user.hpp"
#include "gpu/workspace.hpp"
#include "hip/runtime/device.hpp"

namespace lkv::hip {

using gpu::kCounterBytes;
using gpu::kMaxWorkspaceBytes;

// Lends `use` a workspace that nothing which may overlap its kernels has. It may hold anything: no AMD kernel
// reads what its own call hasn't written. `device` is the current one.
void with_own_workspace(size_t bytes, const DeviceInfo& device, Stream stream, const gpu::WorkspaceUser& use);

}  // namespace lkv::hip
