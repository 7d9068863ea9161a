// What a block keeps in LDS, and how the products read their operands from it. No access has a bank conflict.
#pragma once

#include "hip/decode/scheduler.cuh"
#include "hip/decode/traits.cuh"

namespace lkv::hip {

// A token's values as 16-bit operands, in the order of packet_at. The padding puts eight neighbouring rows on
// different banks.
struct TokenRow {
  Packet latent[kLatentPackets];
  Packet rope[kRopePackets];
  Packet padding[2];
};

// A wave looks up a token for each lane at once, which lasts it this many rounds.
constexpr int kLookupRounds = Wave::kLanes / kWaveTokens;

// Where a wave's next tokens lie in the cache.
struct alignas(16) TokenAddresses {
  const uint8_t* latent[Wave::kLanes];
  const uint8_t* rope[Wave::kLanes];
  const uint8_t* scales[Wave::kLanes];
};

// What is added to the scores of a wave's tokens. They are needed a round later than the addresses, so two lookups' are
// kept.
struct alignas(16) TokenBiases {
  float of[2 * Wave::kLanes];

  __device__ static uint32_t first_of(uint32_t round) { return round % (2 * kLookupRounds) * kWaveTokens; }
};

// fp8_ds_mla's scales of each token in the round, in the order in which the lanes hold them.
struct FloatScales {
  Floats4 scales[kLaneRows][kRoundTokens / kLaneRows];

  [[nodiscard]] __device__ Floats4& of(uint32_t token) { return scales[token % kLaneRows][token / kLaneRows]; }
};

// One panel of a wave's output, on its way to the threads that write it.
struct OutputPanel {
  Floats4 halves[kWaveRows][2][kPanelPackets];

  [[nodiscard]] __device__ Floats4& at(uint32_t row, uint32_t place, uint32_t half) {
    return halves[row][half][place ^ row % 8];
  }
};

// A wave's softmax over its tokens, by query row.
struct RowSums {
  float reference[kWaveRows];
  float exact[kWaveRows];
  float applied[kWaveRows];
};

struct SharedStorage {
  union {
    TokenRow rows[kRoundTokens];
    OutputPanel outputs[kBlockWaves];
  };
  TokenAddresses addresses[kBlockWaves];
  TokenBiases biases[kBlockWaves];
  FloatScales float_scales;
  RowSums row_sums[kBlockWaves];
  float log_sums[kBlockWaves * kWaveRows];  // of a work item's rows
  BlockSchedule schedule;
};

// The first product's left operand: 32 columns of 16 tokens. A lane has one token.
__device__ __forceinline__ Packet read_keys(const Packet* first_token) {
  return first_token[mfma_index() * (sizeof(TokenRow) / sizeof(Packet)) + mfma_group()];
}

// An operand of the second product. A lane has tokens 4 g to 4 g + 3 of each of the step's tiles, as in the scores.
using StepOperand = Words<2 * kStepTiles>;

// The second product takes a panel in this many tiles of 16 columns.
constexpr int kPanelTiles = kPanelColumns / kMfmaSide;
using PanelSums = Floats4[kPanelTiles];

#ifdef __gfx950__

// A panel of the step's values, transposed. Tile t has the 16 columns from 16 t on.
class ValuePanel {
 public:
  __device__ void load(const TokenRow* step, int panel) {
    const TokenRow* row = step + Wave::lane() / 4;
#pragma unroll
    for (int tile = 0; tile < kPanelTiles; ++tile) {
      const auto read = [&](const TokenRow& from) {
        const Packet* columns = from.latent + panel * kPanelPackets + 2 * tile;
        return read_transposed(reinterpret_cast<const Words<2>*>(columns) + Wave::lane() % 4);
      };
      tiles_[tile].lo = read(row[0]);
      tiles_[tile].hi = read(row[kMfmaSide]);
    }
  }

  __device__ void wait() const { wait_for(tiles_[kPanelTiles - 1]); }
  [[nodiscard]] __device__ StepOperand operator[](int tile) const { return tiles_[tile]; }

  // Undoes the order in which the product leaves the columns.
  __device__ static void store(const PanelSums& sums, float factor, OutputPanel& output) {
#pragma unroll
    for (int tile = 0; tile < kPanelTiles; ++tile) {
      output.at(mfma_index(), 2 * tile + mfma_group() / 2, mfma_group() % 2) = sums[tile] * factor;
    }
  }

 private:
  StepOperand tiles_[kPanelTiles];
};

#else

// No read transposes here. So a lane reads one packet of four tokens, and tile t has column t of every packet.
class ValuePanel {
 public:
  __device__ void load(const TokenRow* step, int panel) {
#pragma unroll
    for (int i = 0; i < 4; ++i) tokens_[i] = step[4 * mfma_group() + i].latent[panel * kPanelPackets + mfma_index()];
  }

  __device__ void wait() const { wait_for(tokens_[3]); }
  [[nodiscard]] __device__ StepOperand operator[](int tile) const {
    const auto pair = [&](int first) {
      return (tile % 2 == 0 ? low_halves : high_halves)(tokens_[first][tile / 2], tokens_[first + 1][tile / 2]);
    };
    return {pair(0), pair(2)};
  }

  __device__ static void store(const PanelSums& sums, float factor, OutputPanel& output) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Floats4* tiles = sums + 4 * half;
        output.at(mfma_index(), 4 * mfma_group() + i, half) =
            Floats4{tiles[0][i], tiles[1][i], tiles[2][i], tiles[3][i]} * factor;
      }
    }
  }

 private:
  Packet tokens_[4];
};

#endif

// A float for each of a lane's tokens in a step: 4 g to 4 g + 3 of each tile.
using StepFloats = Vector<float, 4 * kStepTiles>;
constexpr int kLaneTokens = 4 * kStepTiles;

// Which token of the step that is.
__device__ __forceinline__ int step_token(int i) { return i / 4 * kMfmaSide + 4 * mfma_group() + i % 4; }

template <Codec Operand>
__device__ __forceinline__ StepOperand rounded_operand(StepFloats values) {
  StepOperand operand;
#pragma unroll
  for (int i = 0; i < kLaneTokens / 2; ++i) operand[i] = rounded_pair<Operand>(values[2 * i], values[2 * i + 1]);
  return operand;
}

template <Codec Operand>
__device__ __forceinline__ void add_product(const ValuePanel& values, StepOperand weights, PanelSums& sums) {
#pragma unroll
  for (int tile = 0; tile < kPanelTiles; ++tile) sums[tile] = mfma<Operand>(values[tile], weights, sums[tile]);
}

}  // namespace lkv::hip
