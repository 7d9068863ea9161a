// How the matrix instructions describe their operands. No instruction is in here, so the emulator shares this file.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-shared-memory-layout
#pragma once

#include <cstdint>

#include "core/portable.hpp"

namespace lkv::ptx {

enum class Element : uint8_t { kF16, kBf16, kE4m3, kE5m2 };

LKV_SHARED constexpr bool is_fp8(Element type) { return type == Element::kE4m3 || type == Element::kE5m2; }

// The axis along which an operand in shared memory is contiguous.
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

// The step is added right at the product, in one instruction. Added any earlier, it takes three.
struct Descriptor {
  uint64_t base;
  uint64_t step;

  LKV_SHARED constexpr Descriptor operator+(uint32_t bytes) const { return {base, step + (bytes >> 4)}; }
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
  const uint32_t low = ((address & 0x3ffff) >> 4) + (leading >> 4 << 16);
  const uint32_t high = (stride >> 4) + (static_cast<uint32_t>(swizzle) << 30);
  return {uint64_t{high} << 32 | low, 0};
}

}  // namespace lkv::ptx
