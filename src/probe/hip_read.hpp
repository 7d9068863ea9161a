// What the AMD read kernels take.
#pragma once

#include <cstddef>

namespace lkv::hip {

constexpr size_t kVectorBytes = 16;

struct ReadArguments {
  const void* data;
  size_t vectors;
};

}  // namespace lkv::hip
