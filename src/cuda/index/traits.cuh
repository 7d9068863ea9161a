// The sizes of a scoring kernel, and what it is given.
#pragma once

#include "cuda/index/kernels.hpp"
#include "cuda/ptx/operands.cuh"

namespace lkv::cuda::indexer {

using ptx::Element;

constexpr int kWidth = 128;  // of a key, and of a head

// A warp scores a slab of 32 keys at a time, as two tiles of 16 rows. Lane i looks up key i and writes its score.
// In between, lanes 4 g to 4 g + 3 share keys 4 g to 4 g + 3: key 4 g + r is row g + 8 (r % 2) of tile r / 2.
constexpr int kSlabKeys = 32;
constexpr int kTiles = 2;
constexpr int kLaneRows = 4;

// A query token's heads are padded to groups. They lie in pairs, and a product takes one group or a pair.
constexpr int kGroupHeads = 32;
constexpr int kPairHeads = 2 * kGroupHeads;
constexpr int kGroupSums = kGroupHeads / 2;  // of a lane, for one tile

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

  // An SM has as many warps as its registers allow, and they hide each other's waits. Blocks that share an SM
  // don't get equal turns, so that one ends alone; the fastest kernel has a single block.
  static constexpr int kWarps = kFp8 ? 16 : 4;
  static constexpr int kBlocksPerSm = kFp8 ? 1 : Kind == Instruction::kWgmmaFp16 ? 3 : 2;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kStepKeys = kWarps * kSlabKeys;

  // In shared memory, a slab is its codes and then a word of scales for each key.
  static constexpr int kKeyBytes = kIsMxfp4 ? kWidth / 2 : kWidth;
  static constexpr int kCodeBytes = kSlabKeys * kKeyBytes;
  static constexpr int kSlabBytes = kCodeBytes + 4 * kSlabKeys;

  static constexpr int kPairBytes = kPairHeads * kHeadBytes;

  // The groups that share one read of the keys, unless a single query token has more. By then the products take longer
  // than the read.
  static constexpr int kMostGroups = kFp8 ? 12 : 6;

  // Reading a slab takes about as long as the products of this many groups.
  static constexpr int kReadGroups = kFp8 ? 6 : 4;
};

struct ScoreArguments {
  int32_t token_groups = 0;  // of each query token's heads
  int32_t pass_tokens = 0;   // the query tokens that share a pass over the keys
  Divider by_pass_tokens;
  Divider by_blocks;
  bool one_pass_each = false;  // the launch has all query tokens, and each request has pass_tokens of them
  bool in_runs = false;        // each run of 8 keys lies in one page, at a multiple of 16 bytes
  IndexArguments index;
};

// Shared memory has each warp's slab, a weight for each head, and as many pairs of groups as a pass needs.
template <class T>
struct SharedLayout {
  static constexpr uint32_t kWeights = T::kWarps * T::kSlabBytes;
  static constexpr uint32_t kPairs =
      ceil_div<uint32_t>(kWeights + 4 * max(+T::kMostGroups, 8) * kGroupHeads, 1024) * 1024;
};

}  // namespace lkv::cuda::indexer
