// What the kernels of this folder take.
#pragma once

#include <cstdint>

#include "core/jobs.hpp"

namespace lkv::hip {

struct AppendArguments {
  AppendJob job;
  Segments segments;
};

struct DequantizeArguments {
  DequantizeJob job;
  Segments segments;
};

}  // namespace lkv::hip
