// NaN codes that a conversion would turn into numbers.
#pragma once

#include "hip/isa/registers.cuh"

namespace lkv::hip {

// A lane notes them as it widens its part of a row, then makes one of that row's values NaN. The row's scores are then
// NaN, and so is every result that they reach.
class NanMarks {
 public:
  // Bit 7 of any byte marks a NaN.
  __device__ void note_top_bits(uint32_t bytes) { top_bits_ |= bytes; }
  // An e8m0 scale in a float's exponent field, where its NaN is infinity.
  __device__ void note_scale(uint32_t bits) { largest_scale_ = max(largest_scale_, bits); }

  __device__ void apply(Packet& packet) const {
    if ((top_bits_ & 0x80808080U) != 0 || largest_scale_ == kInfinityBits) packet.x = ~0U;
  }

 private:
  uint32_t top_bits_ = 0;
  uint32_t largest_scale_ = 0;
};

}  // namespace lkv::hip
