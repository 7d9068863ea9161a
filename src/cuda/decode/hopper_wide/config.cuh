// The wide kernel's warp roles, register budget and format traits. docs/wide-kernel.md has its design.
#pragma once

#include "cuda/decode/hopper_wide/wide.hpp"
#include "cuda/decode/work_queue.cuh"
#include "cuda/dequant/formats.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace lkv::cuda::wide {

// Two warpgroups compute the output and one the scores. Together they take 504 of the 512 registers that the SM has for
// each thread of a warpgroup, so there is no producer warpgroup: the value warps are the producers too.
constexpr int kValueWarps = 8;
constexpr int kScoreWarps = 4;
constexpr int kWarps = kValueWarps + kScoreWarps;
constexpr int kValueRegisters = 160;
constexpr int kScoreRegisters = 184;
constexpr int kWarpRows = 16;  // each warp of a warpgroup has this many of a wgmma's 64 rows
constexpr int kStages = 3;

// The second value warpgroup uses kValueBarrier + 1, so that one must stay last.
enum NamedBarrier : uint8_t { kMergeBarrier = 1, kScoreBarrier, kProducerBarrier, kValueBarrier };

__device__ constexpr PartialLayout partial_layout() { return {kRows, kLatent / kPacketColumns}; }

// threadIdx.x, hidden from the optimizer so that it is read again at each use. Otherwise the compiler would hoist every
// address derived from it out of the main loop, where the accumulators leave no registers to hold them.
__device__ __forceinline__ uint32_t thread_number() {
  uint32_t thread = threadIdx.x;
  ptx::pin(thread);
  return thread;
}
__device__ __forceinline__ uint32_t lane() { return thread_number() % 32; }

// Quantized caches are dequantized to bf16, which has the range of every block scale. Beside an fp16 query they become
// fp16.
template <Format Id, Element Operand = format_row(Id).latent.codec == Codec::kFp16 ? Element::kF16 : Element::kBf16>
struct Traits : FormatTraits<Id> {
  // A code times a float32 scale may not fit an operand. Such a tile takes an extra stage, for what the rounding loses.
  static constexpr bool kResiduals = FormatTraits<Id>::kFloatScales;
  static constexpr Element kOperand = Operand;
  static constexpr float kLift = 1;  // a value is this times its operand
  static constexpr bool kChecksRange = Operand == Element::kF16 && FormatTraits<Id>::kBlockScales;
};

}  // namespace lkv::cuda::wide
