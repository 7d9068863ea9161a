// The sizes of a scoring kernel, and what the host works out for it.
#pragma once

#include "cuda/index/kernels.hpp"
#include "cuda/ptx/operands.cuh"

#ifndef IX_WARPS
#define IX_WARPS 8
#endif
#ifndef IX_BLOCKS
#define IX_BLOCKS (16 / IX_WARPS)
#endif
#ifndef IX_STAGES
#define IX_STAGES 2
#endif
#ifndef IX_STAGES4
#define IX_STAGES4 4
#endif

namespace lkv::cuda::indexer {

using ptx::Element;

constexpr int kWidth = 128;  // of a key, and of a head

// A warp scores a slab of 32 keys at a time, as two tiles of 16 rows. Lane i looks up key i and writes its score.
// In between, lanes 4 g to 4 g + 3 share keys 4 g to 4 g + 3: key 4 g + r is row g + 8 (r % 2) of tile r / 2.
constexpr int kSlabKeys = 32;
constexpr int kTiles = 2;
constexpr int kLaneRows = 4;

// One product takes this many heads of one query token.
constexpr int kGroupHeads = 32;
constexpr int kTileSums = kGroupHeads / 2;  // of a lane

// The matrix instruction, and the type of both of its operands.
enum class Instruction : uint8_t { kWgmmaFp8, kWgmmaFp16, kMmaFp16 };

template <Format Id, Instruction Kind>
struct Traits {
  static constexpr bool kIsMxfp4 = Id == Format::kMxfp4Index;
  static constexpr bool kFp8 = Kind == Instruction::kWgmmaFp8;
  static constexpr Element kKeyOperand = !kFp8 ? Element::kF16 : kIsMxfp4 ? Element::kE5m2 : Element::kE4m3;

  // An instruction takes 32 bytes of each operand's rows.
  static constexpr int kHeadBytes = kFp8 ? kWidth : 2 * kWidth;
  static constexpr int kDepthSteps = kHeadBytes / 32;

  // An SM has as many warps as its registers allow, and they hide each other's waits.
  static constexpr int kWarps = kFp8 ? IX_WARPS : 4;
  static constexpr int kBlocksPerSm = kFp8 ? IX_BLOCKS : Kind == Instruction::kWgmmaFp16 ? 3 : 2;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kStepKeys = kWarps * kSlabKeys;

  // A stage is one slab: its codes, and then a word of scales for each key.
  static constexpr int kKeyBytes = kIsMxfp4 ? kWidth / 2 : kWidth;
  static constexpr int kCodeBytes = kSlabKeys * kKeyBytes;
  static constexpr int kStageBytes = kCodeBytes + 4 * kSlabKeys;
  static constexpr int kStages = kIsMxfp4 ? (kFp8 ? IX_STAGES4 : 3) : (kFp8 ? IX_STAGES : 2);
  static constexpr int kRingBytes = kStages * kStageBytes;

  // Shared memory has the query's groups, each warp's ring, and the groups' weights, in that order.
  static constexpr int kGroupBytes = kGroupHeads * kHeadBytes;
  static constexpr int kWeightBytes = 4 * kGroupHeads;

  // The groups that share one read of the keys, unless a single query token has more. By then the products take longer
  // than the read.
  static constexpr int kMostGroups = kFp8 ? 10 : 8;

  // Reading a slab takes about as long as the products of this many groups.
  static constexpr int kReadCost = kFp8 ? 6 : 4;
};

struct ScoreArguments {
  IndexArguments index;
  int32_t token_groups;  // of each query token's heads
  int32_t pass_tokens;   // the query tokens that share a pass over the keys
  Divider by_pass_tokens;
  Divider by_token_groups;
  bool in_runs;  // each run of 8 keys lies in one page, at a multiple of 16 bytes
};

template <class T>
ScoreArguments score_arguments(const IndexArguments& index) {
  const Problem& problem = index.job.problem;
  const Plane& codes = problem.cache.latent;
  const int32_t groups = ceil_div(problem.heads, kGroupHeads);
  const int32_t tokens = max(problem.q_len, 1);
  const int32_t pass_tokens = ceil_div(tokens, ceil_div(tokens, max(T::kMostGroups / groups, 1)));
  const bool aligned = (reinterpret_cast<uintptr_t>(codes.base) | static_cast<uintptr_t>(codes.page_stride)) % 16 == 0;
  return {
      index, groups, pass_tokens, Divider(pass_tokens), Divider(groups), aligned && problem.cache.page_size % 8 == 0};
}

}  // namespace lkv::cuda::indexer
