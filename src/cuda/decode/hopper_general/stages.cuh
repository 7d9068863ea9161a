// The Hopper kernel's warp roles and shared memory. Each team has a stage of its own, which two producer warps fill.
#pragma once

#include "cuda/decode/general/tiles.cuh"
#include "cuda/decode/hopper_general/stage.hpp"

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

// A row's three parts in a stage, for a RowReader.
struct StagedRow {
  using Address = uint32_t;
  static constexpr bool kMayBeUnaligned = false;

  Address latent;
  Address rope;
  Address scales;

  StagedRow() = default;
  __device__ StagedRow(const Stage& stage, const StageLayout& layout, int token)
      : latent(ptx::shared_address(stage.bytes) + token * layout.row_bytes),
        rope(latent + layout.rope_offset),
        scales(ptx::shared_address(stage.bytes) + layout.scale_offset + token * layout.scale_stride) {}

  // Only rows of e2m1 codes may lack a rope part, and all of those codes are finite.
  [[nodiscard]] __device__ Address padding() const { return latent; }

  __device__ static uint32_t load_byte(Address from) { return ptx::load_shared<uint8_t>(from); }
  template <int Words>
  __device__ static void load_words(uint32_t* to, Address from) {
    cuda::load_words(*reinterpret_cast<uint32_t (*)[Words]>(to), from);
  }
};

}  // namespace lkv::cuda::general
