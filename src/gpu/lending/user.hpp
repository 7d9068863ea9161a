// This folder lends the library's own workspaces to calls that bring none. It is host code with no vendor in it: a back
// end gives its templates a struct of types and static functions, which each file lists.
#pragma once

#include <cstddef>
#include <functional>

namespace lkv::gpu {

// No decode call needs more.
constexpr size_t kMaxWorkspaceBytes = size_t{256} << 20;

// Puts a call's kernels on its stream.
using WorkspaceUser = std::function<void(void* workspace)>;

}  // namespace lkv::gpu
