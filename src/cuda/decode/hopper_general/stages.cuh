// The Hopper kernel's warp roles and shared memory. Each team has a stage of its own, which two producer warps fill.
#pragma once

#include "cuda/decode/general/tiles.cuh"
#include "cuda/decode/hopper_general/stage.hpp"
#include "cuda/decode/staged_row.cuh"

namespace lkv::cuda::general {

// After the teams come a warpgroup of producers, and one whose last warp runs the tile scheduler.
constexpr int kTeamProducers = kTileTokens / 32;
constexpr int kProducers = kMaxTeams * kTeamProducers;
constexpr int kWarps = 2 * kConsumerWarps;

constexpr int kTeamRegisters = 176;
constexpr int kHelperRegisters = 256 - kTeamRegisters;

struct StageLayouts {
  StageLayout of[2];
};

struct Stage {
  alignas(128) uint8_t bytes[kStageBytes];
  float biases[kTileTokens];
};

// Which tile a stage holds.
struct alignas(8) StageLabel {
  int32_t cache;
  int32_t token;
};

struct HopperShared : Shared {
  WorkQueue<kWarps> work;
  StageLabel labels[kMaxTeams];
  uint64_t full[kMaxTeams];
  uint64_t empty[kMaxTeams];
  Stage stages[kMaxTeams];
  alignas(1024) ValueTile values[kMaxTeams];
};
static_assert(sizeof(HopperShared) <= 227 * 1024, "a block on Hopper can have 227 KB of shared memory");

__device__ __forceinline__ StagedRow staged_row(const Stage& stage, const StageLayout& layout, int token) {
  const uint32_t latent = ptx::shared_address(stage.bytes) + token * layout.row_bytes;
  return {latent, latent + layout.rope_offset,
          ptx::shared_address(stage.bytes) + layout.scale_offset + token * layout.scale_stride};
}

}  // namespace lkv::cuda::general
