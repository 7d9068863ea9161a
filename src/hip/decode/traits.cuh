// The kernel's sizes, and what it makes of a row of the format table.
#pragma once

#include "hip/decode/arguments.hpp"
#include "hip/dequant/codes.cuh"
#include "hip/isa/matrix.cuh"

namespace lkv::hip {

using gpu::Call;
using gpu::kPacketColumns;

// Every row is worked on as if it were this wide.
constexpr int kLatentColumns = 512;
constexpr int kRopeColumns = 64;
constexpr int kLatentPackets = kLatentColumns / kPacketColumns;
constexpr int kRopePackets = kRopeColumns / kPacketColumns;

// Both products take the columns in panels, and load one panel while they multiply the one before.
constexpr int kPanelColumns = kDsBlock;
constexpr int kPanelPackets = kPanelColumns / kPacketColumns;
constexpr int kPanels = kLatentColumns / kPanelColumns;

// In a round, each wave loads its tokens into LDS, and then works through its team's in steps.
constexpr RoundShape kRound = kIsGfx950 ? kGfx950Round : kGfx942Round;
constexpr int kWaveTokens = kRound.wave_tokens;
constexpr int kRoundTokens = kBlockWaves * kWaveTokens;
constexpr int kStepTokens = kRound.step_tokens;
constexpr int kStepTiles = kStepTokens / kMfmaSide;

// Neighbouring lanes load neighbouring bytes of one row, and each takes part in this many rows.
constexpr int kRowLanes = kIsGfx950 ? 4 : 8;
constexpr int kLaneRows = kWaveTokens * kRowLanes / Wave::kLanes;
constexpr int kLaneRopePackets = kRopePackets / kRowLanes;

// A lane's run of codes widens to `Run` packets. Those lie kRowLanes apart in LDS, so that a row's lanes write side by
// side. This gives the packet of the cache's row that lies at a place of the row in LDS.
template <int Run>
__device__ constexpr uint32_t packet_at(uint32_t place) {
  const uint32_t within = place % (Run * kRowLanes);
  return place - within + within % kRowLanes * Run + within / kRowLanes;
}

template <Format Id>
struct Traits {
  static constexpr Segment kLatent = format_row(Id).latent;
  static constexpr Segment kRope = format_row(Id).rope;
  static constexpr BlockScales kBlocks = format_row(Id).blocks;
  static constexpr bool kFixedWidths = format_row(Id).has_fixed_widths();
  static constexpr bool kHasRope = !kFixedWidths || format_row(Id).fixed.rope > 0;
  static constexpr int kTailColumns = format_row(Id).value_tail;
  static constexpr bool kQuantized = format_row(Id).is_quantized();
  static constexpr float kUnit = unit_of(kLatent.codec);
  static constexpr bool kTensorScale = kLatent.scale == ScaleKind::kPerTensor;
  static constexpr bool kFloatScales = kLatent.scale == ScaleKind::kFloatBlocks;
  static constexpr bool kBlockScales = kLatent.has_block_scales();
  static constexpr Codec kOperand = kLatent.codec == Codec::kFp16 ? Codec::kFp16 : Codec::kBf16;

  // The packets in one load of 16 bytes.
  static constexpr int kRun = 16 / kLatent.bits();
  static_assert(!kFloatScales || kRun * kRowLanes <= kPanelPackets, "a panel has the columns of one float scale");

  using LatentCodes = Codes<kLatent, kRun, kBlocks>;
  using RopeCodes = Codes<kRope, kHasRope ? kLaneRopePackets : kRun, kBlocks>;  // or those of a value tail

  // What all widened values must still be multiplied by.
  __device__ static float tensor_scale(const CacheView& cache) {
    return kTensorScale ? cache.tensor_scale.get() * kUnit : 1;
  }
};

// A wave's place in its block.
struct Role {
  int wave;
  int team_waves;
  int member;  // of its team: it decides the wave's query rows

  __device__ explicit Role(const DecodeArguments& arguments)
      : wave(Wave::index()), team_waves(arguments.team_waves), member(wave & (team_waves - 1)) {}

  // Its team's tokens, counted from the round's first.
  [[nodiscard]] __device__ int first_token() const { return (wave - member) * kWaveTokens; }
  [[nodiscard]] __device__ int end_token() const { return first_token() + team_waves * kWaveTokens; }

  // A wave that is a team by itself waits for no other.
  __device__ void sync_team() const {
    if (team_waves > 1) sync_block();
    sync_wave();
  }
};

static_assert(sizeof kZeros >= 2 * kLatentColumns);

}  // namespace lkv::hip
