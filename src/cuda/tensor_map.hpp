// Describes an array to ptx::tma_tensor_copy.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <initializer_list>

#include "cuda/ptx/operands.cuh"

namespace lkv::cuda {

struct TensorAxis {
  int64_t size;    // in elements, from 1 to 2^32
  int64_t stride;  // in bytes, a multiple of 16 below 2^40; ignored for the innermost axis, which is contiguous
  int32_t box;     // elements that one copy takes, up to 256
};

// Axes go from the innermost outwards. A box's row is a multiple of 16 bytes, and as wide as the swizzle if there is
// one. `element_bytes` is 1, 2, 4 or 8. A device must be current.
CUtensorMap tensor_map(const void* base, int element_bytes, std::initializer_list<TensorAxis> axes,
                       ptx::Swizzle swizzle = ptx::Swizzle::kNone,
                       CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B);

}  // namespace lkv::cuda
