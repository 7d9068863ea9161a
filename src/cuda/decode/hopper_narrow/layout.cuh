// The narrow kernel's sizes and shared memory. docs/kernels.md has its design.
#pragma once

#include <type_traits>

#include "cuda/decode/hopper_narrow/narrow.hpp"
#include "cuda/decode/plan.cuh"
#include "cuda/formats/formats.cuh"
#include "cuda/ptx/shared.cuh"

namespace lkv::cuda::narrow {

// Two warpgroups in each of the first two roles, and one of loaders, whose last warp walks the schedule.
constexpr int kRoleWarps = 8;
constexpr int kRoleThreads = 32 * kRoleWarps;
constexpr int kWarps = 2 * kRoleWarps + 4;

// The loaders give up some of the registers that a block starts with.
constexpr int kLaunchRegisters = 96;
constexpr int kMaxStages = 6;

enum NamedBarrier : uint8_t { kValueBarrier = 1, kWrittenBarrier, kScoreBarrier };  // each half has its own

// What the loader learns about each slot of a tile. A token's lift is the logarithm of the factor that its operands
// lack.
template <class Scales>
struct Notes {
  float bias[kTileTokens];
};
template <bool ScalesRope>
struct Notes<E8m0Scales<ScalesRope>> {
  float bias[kTileTokens];
  float factor[kTileTokens];
  float lift[kTileTokens];
  float hazard[kTileTokens];  // the factor, enlarged where small blocks lost bits
  float rope_factor[2][kTileTokens];
  uint32_t exponents[2][kTileTokens][2];  // [half of the row][slot][four blocks]
};
template <>
struct Notes<FloatScales> {
  float bias[kTileTokens];
  float factor[kTileTokens];
  float scale[4][kTileTokens];
  uint16_t ratio[4][kTileTokens];  // fp16
};

struct RowResult {
  uint8_t* out;
  float factor;
};

template <class CacheFormat, int Rows, int LatentDim>
struct Traits {
  using Latent = typename CacheFormat::Latent;
  using Rope = typename CacheFormat::Rope;
  using Scales = typename CacheFormat::Scales;
  using Cache = CacheFormat;
  static constexpr int kRows = Rows;
  static constexpr int kLatent = LatentDim;
  static constexpr int kHalf = kLatent / 2;  // the columns of a score warpgroup, beside 32 of the rope part
  static constexpr int kSums = kRows / 2;    // a thread's share of a 64-row product
  static constexpr PartialLayout kPartial{kRows, kLatent / kPacketColumns};

  // Quantized codes become fp16, so the query is scaled into that range, and weights carry their token's magnitude.
  static constexpr bool kQuantized = Latent::kBits < 16;
  // The score warps leave 4-bit codes behind as bytes, so that they are decoded only once.
  static constexpr bool kExpands = Latent::kBits == 4;
  // Without block scales, the latent and rope parts add up in the same sums.
  static constexpr bool kOneSum = Scales::kBlock == 0;
  // A bf16 rope part may meet an fp16 query, which takes two bf16 terms.
  static constexpr int kRopeTerms = kQuantized && Rope::kBits == 16 ? 2 : 1;

  static constexpr int kLoaderRegisters = kRows > 16 && kOneSum ? 48 : 64;
  static constexpr int kScoreRegisters = kRows > 16 ? (Latent::kBits == 8 ? 96 : 88) : (kExpands ? 104 : 96);
  static constexpr int kValueRegisters = (5 * kLaunchRegisters - kLoaderRegisters) / 2 - kScoreRegisters;
  static constexpr int kBatch = 64 / kRows;  // products started together: their operands fill registers too
  static_assert(kLoaderRegisters + 2 * (kScoreRegisters + kValueRegisters) <= kWarps / 4 * kLaunchRegisters);

  static constexpr int kLatentBytes = kLatent * Latent::kBits / 8 + Scales::kRowBytes;
  static constexpr int kRowBytes = kLatentBytes + 64 * Rope::kBits / 8;  // at most
  static constexpr int kSlabBytes = kRows * 128;                         // 64 columns of a 16-bit operand
  static constexpr int kScoreStride = kTileTokens + 4;

  // The products number a tile's tokens by "slot". A thread's two slots are tokens 8 apart, and neighbouring quads' are
  // 64 bytes apart in the banks.
  __device__ static constexpr int spread(int quad) {
    return kExpands ? (quad & 4) | (quad << 1 & 2) | (quad >> 1 & 1) : quad;
  }
  __device__ static constexpr int token_in_slot(int slot) {
    return (slot & 48) | (slot & 1) << 3 | spread(slot >> 1 & 7);
  }
  __device__ static constexpr int slot_of_token(int token) {
    return (token & 48) | (token >> 3 & 1) | spread(token & 7) << 1;
  }

  // All 16-bit rows start in the same bank. So some lanes load two vectors in the opposite order, and swap them back.
  static constexpr bool kStaggers = Latent::kBits == 16;

  struct Stage {
    // Rows lie as they do in the cache: a copy that shifts them within a 128-byte line loses an eighth of its speed.
    alignas(128) uint8_t rows[kTileTokens * kRowBytes];
    alignas(16) Notes<Scales> notes;
  };

  // What the score warps hand to the value warps.
  struct Scored {
    alignas(16) float scores[2][kRows][kScoreStride];  // each half of the row adds its part
    alignas(16) float lifts[2][Latent::kBits == 8 ? kTileTokens : 4];
    alignas(16) uint8_t bytes[kExpands ? kLatent / 16 : 1][kExpands ? kTileTokens : 1][16];
  };
  static constexpr int kHandoffs = kQuantized && kRows == 16 ? 3 : 2;  // a third lets the roles drift apart

  struct Fixed {
    uint8_t query[kLatent / 64 + kRopeTerms][kSlabBytes];
    uint8_t weights[2][kSlabBytes];
    Scored scored[kHandoffs];
    alignas(16) float query_factors[2][2][kRows];  // [half][latent, rope][row]
    alignas(16) float shrinks[2][kRows];
    RowResult results[kRows];
    Plan<kWarps> plan;
    uint64_t first_asked[kMaxStages], loaded[kMaxStages], drained[kMaxStages], scores_ready[kHandoffs];
  };

  static constexpr int kStages =
      smaller<int>((kSharedBytes - ceil_div<int>(sizeof(Fixed), 128) * 128) / sizeof(Stage), kMaxStages);
  static constexpr int kLoaders = smaller(kStages, 3);  // warps, which take tiles in turn
  static_assert(kStages >= kHandoffs, "one tile must load while another is used");

  struct Shared : Fixed {
    Stage stages[kStages];
  };
};

// A query or weight operand: rows of 128 bytes, swizzled.
__device__ __forceinline__ ptx::Descriptor slab_descriptor(const void* slab) {
  return ptx::descriptor(ptx::shared_address(slab), 16, 1024, ptx::Swizzle::k128);
}
__device__ __forceinline__ uint32_t slab_offset(int row, int byte) { return row * 128 + (byte ^ (row % 8 * 16)); }

}  // namespace lkv::cuda::narrow
