// The portable kernel's sizes and shared memory. docs/portable-kernel.md has its design.
#pragma once

#include "cuda/decode/plan.cuh"
#include "cuda/decode/portable/portable.hpp"
#include "cuda/decode/portable/widen.cuh"

namespace lkv::cuda::portable {

constexpr int kSharedBytes = 101376;  // all that a block may have on sm_86, 89 and 120

// Two crews of four warps attend to 16 tokens of every stage each. A warp has a quarter of the columns.
constexpr int kCrews = 2;
constexpr int kCrewWarps = 4;
constexpr int kCrewThreads = 32 * kCrewWarps;
constexpr int kCrewTokens = 16;
constexpr int kWorkerWarps = kCrews * kCrewWarps;
constexpr int kWorkerThreads = 32 * kWorkerWarps;
constexpr int kStageTokens = kCrews * kCrewTokens;
constexpr int kMaxStages = 3;                          // each has a loader warp
constexpr int kWarps = kWorkerWarps + kMaxStages + 1;  // the last walks the schedule

// Narrower rows are filled up with zeros.
constexpr int kLatent = 512;
constexpr int kRope = 64;
constexpr int kQuarter = kLatent / kCrewWarps;
constexpr int kOctets = kQuarter / 32;  // of one row's latent part, in one lane

// Each crew has a barrier, and so does each stage, where its loader waits for the workers to drain it. On Ampere,
// waiting at a barrier in shared memory would spin.
enum NamedBarrier : uint8_t { kWorkerBarrier = 1, kCrewBarrier, kDrainedBarrier = kCrewBarrier + kCrews };
constexpr int kDrainedThreads = kWorkerThreads + 32;

// A lane of the matrix instruction meets two query rows and two tokens, eight apart.
struct Worker {
  int crew;
  int quarter;
  int lane;

  // Nothing derived from a new Worker is worked out ahead, where it would take registers from the main loop.
  __device__ explicit Worker(int warp)
      : crew(warp / kCrewWarps), quarter(warp & (kCrewWarps - 1)), lane(static_cast<int>(kept(lane_index()) % 32)) {}

  [[nodiscard]] __device__ int quad() const { return lane / 4; }
  [[nodiscard]] __device__ int quad_lane() const { return lane % 4; }

  // The crews number their rows in opposite order, so that each ends up writing its first.
  [[nodiscard]] __device__ int row(int which) const { return 8 * (which ^ crew) + quad(); }

  [[nodiscard]] __device__ int first_token() const { return kCrewTokens * crew; }

  // Of the rope part, a warp takes 32 columns of eight tokens.
  [[nodiscard]] __device__ int rope_half() const { return quarter % 2; }
  [[nodiscard]] __device__ int rope_column() const { return quarter / 2 * 32; }

  // The order of a sum is free, so a lane's columns are simply those of its 16-byte loads.
  template <class Codes>
  [[nodiscard]] __device__ int column(int octet) const {
    constexpr int kLoadOctets = 16 / Codes::kBits;
    return kQuarter * quarter + 8 * ((octet / kLoadOctets * 4 + quad_lane()) * kLoadOctets + octet % kLoadOctets);
  }
};

// For the addresses that the main loop uses.
__device__ __forceinline__ uint32_t kept_address(const void* pointer) { return kept(ptx::shared_address(pointer)); }

// The stages that a piece takes.
struct Stretch {
  int begin;
  int end;

  __device__ explicit Stretch(const Piece& piece)
      : begin(uniform(piece.first_tile * kTileTokens)),
        end(uniform(smaller(piece.end_tile * kTileTokens, piece.job.length))) {}
};

// 32 columns of all query rows, as two operands of the matrix instruction: [pair][half of the rows][lane].
using QueryBlock = uint32_t[4][2][32];

// The output product's first operand: [half of the tokens][first or second row][lane].
using Weights = uint32_t[2][2][32];

// A lane's share of a 16 x 8 product: two neighbouring columns of its first row, and then of its second.
using Sums = float[4];
using Output = Sums[kOctets][4];  // by pair

// A row's softmax in one crew. Dividing the output by the weights as they were rounded cancels most of that rounding.
struct Total {
  float reference;
  float sum;
  float rounded_sum;
};

template <class CacheFormat>
struct Traits {
  using Latent = Widen<typename CacheFormat::Latent>;
  using Rope = Widen<typename CacheFormat::Rope>;
  using Scales = typename CacheFormat::Scales;
  static constexpr Element kOperand = Latent::kOperand;
  static constexpr bool kQuantized = Latent::kBits < 16;
  static constexpr bool kMxScales = Scales::kBlock == kMxBlock;
  static constexpr bool kFloatScales = Scales::kBlock == kDsBlock;

  // What a sum of lifted factors times latent operands is multiplied by, to come out true.
  static constexpr float kRestore = 1 / (Latent::kQueryLift * Latent::kUnit);

  static constexpr int kLatentBytes = kLatent * Latent::kBits / 8;
  static constexpr int kRopeBytes = kRope * Rope::kBits / 8;
  static constexpr int kRowBytes = kLatentBytes + kRopeBytes;
  static constexpr int kScaleWords = kMxScales ? 5 : kFloatScales ? 4 : 1;

  // Two neighbouring tokens are read at once, 64 bytes of each. So the odd ones lie apart, in the other banks.
  __device__ static constexpr int row_offset(int token) {
    return token / 2 * kRowBytes + token % 2 * (kStageTokens / 2 * kRowBytes + 64);
  }

  struct Stage {
    alignas(32) uint8_t rows[kStageTokens * kRowBytes + 64];
    uint32_t scales[kScaleWords][kStageTokens];
    float bias[kStageTokens];
    uint64_t loaded;
  };

  // fp8_ds_mla's scales go into the weights. They need not be powers of two, so such a weight takes two terms.
  static constexpr int kWeightSets = kFloatScales ? kCrewWarps : 1;
  static constexpr int kWeightTerms = kFloatScales ? 2 : 1;

  // What the warps of a crew tell each other.
  struct Exchange {
    float4 scores[kCrewWarps][2][32];  // [quarter][half of the tokens][lane]
    Weights weights[kWeightSets][kWeightTerms];
    float shrinks[2][2][32];  // laid out as weights are
  };

  // Registers are short, so as many of the query's octets as fit stay in shared memory. The others pass through it, and
  // then make way for the second term, which only quantized formats need.
  static constexpr int kSharedOctets = Latent::kBits == 4 || kFloatScales ? kOctets : kOctets - 1;
  static constexpr int kLastingOctets = kSharedOctets + (kQuantized ? kOctets : 0);

  struct Fixed {
    union {
      QueryBlock query[larger(kOctets, kLastingOctets)][kCrewWarps];
      struct {
        QueryBlock lasting_query[kLastingOctets][kCrewWarps];
        Exchange of[kCrews];
      } exchanges;
      float4 handover[kOctets][kWorkerThreads];
    };
    QueryBlock rope_query[kQuantized ? 2 : 1][kRope / 32];  // by term
    Total totals[kCrews][kRows];
    Plan<kWarps> plan;
  };

  static constexpr int kStages = Latent::kBits == 16 || kFloatScales ? 2 : kMaxStages;

  struct Shared : Fixed {
    Stage stages[kStages];
  };
  static_assert(sizeof(Shared) <= kSharedBytes);
};

}  // namespace lkv::cuda::portable
