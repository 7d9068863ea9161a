// How the matrix instructions describe their operands. No instruction is in here, so the emulator shares this file.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-shared-memory-layout
#pragma once

#include <cstdint>

#include "core/portable.hpp"

namespace lkv::ptx {

enum class Element : uint8_t { kF16, kBf16, kE4m3, kE5m2, kS8 };

// The axis along which an operand in shared memory is contiguous. Only 16-bit elements can be kMN ("transposed").
enum class Major : uint8_t { kK, kMN };

// The values are those of the descriptor's field.
enum class Swizzle : uint8_t { kNone = 0, k128 = 1, k64 = 2, k32 = 3 };

LKV_SHARED constexpr uint32_t row_bytes(Swizzle swizzle) {
  return swizzle == Swizzle::kNone ? 16 : 256 >> static_cast<int>(swizzle);
}

// Where wgmma and tensor copies keep the byte that would lie at `address` without a swizzle.
LKV_SHARED constexpr uint32_t swizzled(uint32_t address, Swizzle swizzle) {
  return address ^ ((address >> 3) & (row_bytes(swizzle) - 16));
}

// Two words rather than one of 64 bits: stepping through a tile is then a 32-bit addition.
struct Descriptor {
  uint32_t low;
  uint32_t high;

  LKV_SHARED constexpr Descriptor operator+(uint32_t bytes) const { return {low + (bytes >> 4), high}; }
};

// An operand is made of atoms: 8 rows of row_bytes(swizzle), back to back, aligned to their size if swizzled.
//
//                    a row runs along   `leading` bytes to the next atom   `stride` bytes to the next atom
//   kK,  no swizzle  K                  along K                            along M or N
//   kK,  swizzled    K                  (unused)                           along M or N
//   kMN, no swizzle  M or N             along K                            along M or N
//   kMN, swizzled    M or N             along M or N                       along K
LKV_SHARED constexpr Descriptor descriptor(uint32_t address, uint32_t leading, uint32_t stride,
                                           Swizzle swizzle = Swizzle::kNone) {
  return {((address & 0x3ffff) >> 4) + (leading >> 4 << 16), (stride >> 4) + (static_cast<uint32_t>(swizzle) << 30)};
}

template <Element A, Element B, Major MajorA, Major MajorB, class Sum, int Count>
LKV_SHARED constexpr void check_wgmma() {
  constexpr bool kWide = A == Element::kF16 || A == Element::kBf16;
  constexpr bool kFp8 = (A == Element::kE4m3 || A == Element::kE5m2) && (B == Element::kE4m3 || B == Element::kE5m2);
  static_assert(Count >= 4 && Count <= 128 && (Count & (Count - 1)) == 0, "N is 8, 16, 32, 64, 128 or 256");
  static_assert(A == B || kFp8, "only the fp8 types mix");
  static_assert(kWide || (MajorA == Major::kK && MajorB == Major::kK), "8-bit operands are K-major");
  static_assert(sizeof(Sum) == 4 && (static_cast<Sum>(0.5F) == 0) == (A == Element::kS8),
                "s8 sums in int, others in float");
}

}  // namespace lkv::ptx
