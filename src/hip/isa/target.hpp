// The instruction sets that the kernels are built for.
#pragma once

#include <cstdint>

namespace lkv::hip {

enum class Target : uint8_t { kGfx950, kGfx942 };

}  // namespace lkv::hip
