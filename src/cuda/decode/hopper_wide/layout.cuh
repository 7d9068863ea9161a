// The wide kernel's sizes and shared memory. docs/wide-kernel.md has its design.
#pragma once

#include "cuda/decode/hopper_wide/wide.hpp"
#include "cuda/decode/work_queue.cuh"
#include "cuda/dequant/formats.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace lkv::cuda::wide {

// Two warpgroups for the values, and one for the scores. Together they have all but 1 in 64 of the SM's registers.
constexpr int kValueWarps = 8;
constexpr int kScoreWarps = 4;
constexpr int kWarps = kValueWarps + kScoreWarps;
constexpr int kValueRegisters = 160;
constexpr int kScoreRegisters = 184;
constexpr int kWarpRows = 16;  // of a product, in each warp of a warpgroup

// Each value warpgroup has its own.
enum NamedBarrier : uint8_t { kMergeBarrier = 1, kScoreBarrier, kFillBarrier, kValueBarrier };

__device__ constexpr PartialLayout partial_layout() { return {kRows, kLatent / kPacketColumns}; }

// An atom is one slab of a group of rows, in the 128-byte swizzle. A group's atoms lie back to back, so that one box of
// a tensor map fills them from one stream-K range of the cache.
constexpr int kAtomBytes = kGroupRows * kLineBytes;
constexpr int kGroupBytes = kSlabs * kAtomBytes;
constexpr int kStageBytes = kRows / kGroupRows * kGroupBytes;
constexpr int kStages = 3;
static_assert(kRows == kTileTokens, "a stage holds either a block of queries or a tile");

// The thread's number, worked out anew at each use. Left alone, the compiler would keep whatever follows from it across
// the main loop, where the products leave few registers.
__device__ __forceinline__ uint32_t thread_number() {
  uint32_t thread = threadIdx.x;
  ptx::pin(thread);
  return thread;
}
__device__ __forceinline__ uint32_t lane() { return thread_number() % 32; }

// Where a row's octet number `octet` of the first slab lies. Further slabs are kAtomBytes apart.
__device__ __forceinline__ uint32_t octet_offset(uint32_t row, uint32_t octet) {
  return row / kGroupRows * kGroupBytes + row % kGroupRows * kLineBytes + (octet ^ row % kGroupRows) * 16;
}

// An operand that is summed along its rows, 16 columns a step.
__device__ __forceinline__ ptx::Descriptor along_rows(uint32_t address, uint32_t group_bytes = kGroupBytes) {
  return ptx::descriptor(address, 16, group_bytes, ptx::Swizzle::k128);
}
__device__ constexpr uint32_t step_offset(int step) { return step / 4 * kAtomBytes + step % 4 * 32; }

// What travels with a stage.
struct StageMetadata {
  // From the filling, for each group of rows.
  alignas(16) uint8_t live[kValueWarps];  // a bit for each token that is there
  uint8_t bad[kValueWarps];               // an index points outside the cache
  uint32_t residual;                      // the stage only corrects the next one's scores
  // From the score warps.
  alignas(4) bool underflows[kScoreWarps];  // of fp16 weights
  float rescales[kRows];                    // of the output so far
  float factors[kRows];                     // that normalize it, after a work item's last tile
};

template <Format Id>
struct Traits : FormatTraits<Id> {
  using Cache = FormatTraits<Id>;
  static constexpr bool kResiduals = Cache::kFloatScales;
  static constexpr Element kOperand = Cache::kQuantized ? Element::kBf16 : Cache::Latent::kOperand;
};

struct Shared {
  uint8_t stages[kStages][kStageBytes];
  uint8_t rope_queries[kRows / kGroupRows][kAtomBytes];  // the latent part is in registers
  StageMetadata metadata[kStages];
  int32_t seen[kRows];                   // tokens, by each row
  uint16_t largest_values[kValueWarps];  // of an fp16 cache: what each value warp saw in a work item
  WorkQueue<kWarps> work;
  uint64_t landed[kValueWarps];  // rows that their warp has yet to hand over
  uint64_t filled[kStages], started[kStages], scored[kStages];
};
static_assert(sizeof(Shared) <= 227 * 1024);

}  // namespace lkv::cuda::wide
