// Stands in for src/cuda/ptx/relu.cuh.
#pragma once

#include <cmath>

#include "core/portable.hpp"

namespace lkv::ptx {

inline float relu(float x) {
  if (std::isnan(x)) return bits_as<float>(0x7fffffffU);
  return x > 0 ? x : 0;
}

}  // namespace lkv::ptx
