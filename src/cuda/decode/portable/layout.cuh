// The portable kernel's sizes and shared memory. docs/portable-kernel.md has its design.
#pragma once

#include <type_traits>

#include "cuda/decode/plan.cuh"
#include "cuda/decode/portable/portable.hpp"
#include "cuda/decode/portable/widen.cuh"
#include "cuda/decode/residual.cuh"

namespace lkv::cuda::portable {

constexpr int kSharedBytes = 101376;  // all that a block may have on sm_86, 89 and 120

// A crew of score warps takes a stage at a time, and each of its warps a quarter of the columns.
constexpr int kCrewWarps = 4;
constexpr int kCrewThreads = 32 * kCrewWarps;
constexpr int kValueWarps = 8;
constexpr int kMaxStages = 5;

// Narrower rows are filled up with zeros.
constexpr int kLatent = 512;
constexpr int kRope = 64;
constexpr int kQuarter = kLatent / kCrewWarps;

constexpr int kLaneOctets = kQuarter / 32;          // of one row's latent part, in a score warp
constexpr int kQuerySteps = 2 * (kLaneOctets + 1);  // of the score product, with the rope part's

// The score product takes a group of tokens at a time, and the output product a step.
constexpr int kGroupTokens = 8;
constexpr int kStepTokens = 2 * kGroupTokens;

enum NamedBarrier : uint8_t {
  kWorkerBarrier,
  kScoredBarrier,  // for each crew: its quarters' scores are there
};

// A lane of the matrix instruction meets two query rows, `quad` and the one eight further.
struct Worker {
  int part;  // which of the columns its warp has
  int lane;

  // Nothing derived from a new Worker is worked out ahead, where it would take registers from the main loop.
  __device__ static Worker among(uint32_t warps) {
    const uint32_t thread = kept(threadIdx.x);
    return {static_cast<int>(thread / 32 % warps), static_cast<int>(thread % 32)};
  }

  [[nodiscard]] __device__ int quad() const { return lane / 4; }
  [[nodiscard]] __device__ int quad_lane() const { return lane % 4; }
  [[nodiscard]] __device__ int row(int which) const { return 8 * which + quad(); }
};

// For the addresses that the main loops use.
__device__ __forceinline__ uint32_t kept_address(const void* pointer) { return kept(ptx::shared_address(pointer)); }

// The tokens that a piece takes.
struct Stretch {
  int begin;
  int end;

  __device__ explicit Stretch(const Piece& piece)
      : begin(uniform(piece.first_tile * kTileTokens)),
        end(uniform(smaller(piece.end_tile * kTileTokens, piece.job.length))) {}
};

__device__ __forceinline__ PartialLayout partial_layout(const Problem& problem) {
  return {kRows, problem.cache.latent_dim / kPacketColumns};
}

// A lane's share of a 16 x 8 product: two neighbouring columns of its first row, and then of its second.
using Sums = float[4];

// One row's softmax, over the tokens of one lane.
struct alignas(16) RunningSums {
  float reference;
  float sum;
  float rounded_sum;  // dividing the output by the weights as they were rounded cancels most of that rounding
  float padding = 0;
};

// A bf16 factor for each token of a stage. A value lane finds those of all its tokens in 16 bytes.
struct alignas(16) Multipliers {
  uint16_t values[32];

  __device__ uint16_t& at(int token) { return values[token % 8 / 2 * 8 + token / 8 * 2 + token % 2]; }
  static constexpr int kGroupBytes = 4;
};

// A stage's scales in MXFP4, as Widen takes them.
struct MxStageScales {
  Multipliers of_block[(kLatent + kRope) / kMxBlock];
};

// And in fp8_ds_mla, where a block is a quarter. Scores take them as they are, and weights as two terms.
struct FloatStageScales {
  float of_block[kCrewWarps][32];
  Multipliers terms[kCrewWarps][2];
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

  static constexpr bool kResiduals = kOperand == Element::kF16;

  static constexpr int kLatentBytes = kLatent * Latent::kBits / 8;
  static constexpr int kRopeBytes = kRope * Rope::kBits / 8;

  static constexpr int kStageTokens = kQuantized ? 32 : 16;
  static constexpr int kGroups = kStageTokens / kGroupTokens;
  static constexpr int kSteps = kStageTokens / kStepTokens;

  // Two crews take turns where memory is not the limit. More than 20 warps would lack registers.
  static constexpr int kCrews = kQuantized ? 2 : 1;
  static constexpr int kScoreWarps = kCrews * kCrewWarps;
  static constexpr int kWorkerWarps = kScoreWarps + kValueWarps;
  static constexpr int kLoaders = kCrews == 2 ? 3 : kMaxStages;
  static constexpr int kWarps = kWorkerWarps + kLoaders + 1;  // the last walks the schedule

  // A value warp reads 32 bytes of every second token at once, so those lie an odd multiple of 32 apart. A score warp
  // reads 64 bytes of two neighbours, so the odd tokens lie by themselves, 64 bytes further.
  static constexpr int kRowStride = (kLatentBytes + kRopeBytes) | 32;
  __device__ static constexpr int row_offset(int token) {
    return token / 2 * kRowStride + token % 2 * (kStageTokens / 2 * kRowStride + 64);
  }

  // The weights' residuals take the place of a stage's first rope parts, which only the scores needed. Each of those
  // holds 32 lanes' pairs.
  __device__ static constexpr int residuals_offset(int group, int which_row) {
    return row_offset(2 * group + which_row) + kLatentBytes;
  }
  static_assert(!kResiduals || (kSteps == 1 && kRopeBytes == 32 * sizeof(uint32_t)));

  struct Stage {
    alignas(32) uint8_t rows[kStageTokens * kRowStride + (kRowStride > kLatentBytes + kRopeBytes ? 32 : 64)];
    float bias[kStageTokens];
    std::conditional_t<kMxScales, MxStageScales, std::conditional_t<kFloatScales, FloatStageScales, NoScales>> scales;
  };

  struct Fixed {
    // Of an fp16 query: [step][thread]. It comes first, so that two neighbouring warps' addresses differ in one bit.
    uint4 query_terms[kMxScales ? kQuerySteps * kCrewThreads : 1];
    float4 scores[kCrews][kCrewWarps][kGroups][32];   // each quarter's part, as its lanes have it
    RunningSums sums[kCrews > 1 ? kCrewThreads : 1];  // where the crews pass them on
    float row_factors[2][32];  // of the output so far. Laid out as weights are, but only for the first lane of a quad
    uint32_t weights[kGroups][2][32];  // the output product's first operand: [first or second row][lane]
    Plan<kWarps> plan;
    uint64_t loaded[kMaxStages], drained[kMaxStages];
    uint64_t weighed[kCrews], taken[kCrews];  // a crew's weights are there, and the value warps have them
  };

  static constexpr int kStages = smaller<int>((kSharedBytes - sizeof(Fixed)) / sizeof(Stage), kMaxStages);
  static_assert(kStages >= kLoaders);

  struct Shared : Fixed {
    Stage stages[kStages];
  };
  static_assert(sizeof(Shared) <= kSharedBytes);
};

// Each stage is one crew's turn, and so is the end of a piece. Every worker keeps count of them all.
template <class T>
class Turns {
 public:
  [[nodiscard]] __device__ const Cursor<T::kStages>& stage() const { return stage_; }
  [[nodiscard]] __device__ uint32_t stage_offset() const { return stage_.index * sizeof(typename T::Stage); }
  [[nodiscard]] __device__ uint32_t crew() const { return turn_ % T::kCrews; }

  __device__ void signal_weighed(typename T::Shared& shared) const { signal(shared.weighed[crew()]); }
  __device__ void wait_until_weighed(typename T::Shared& shared) const {
    wait(shared.weighed[crew()], turn_ / T::kCrews % 2);
  }

  // Those of the crew's previous turn, which all its warps have read once they have weighed them.
  __device__ void wait_until_scores_read(typename T::Shared& shared) const {
    wait(shared.weighed[crew()], (turn_ / T::kCrews % 2) ^ 1);
  }

  // The value warps say that they have taken this turn's weights, and the next turn's crew waits for that.
  __device__ void signal_taken(typename T::Shared& shared) const { signal(shared.taken[crew()]); }
  __device__ void wait_until_taken(typename T::Shared& shared) const {
    wait(shared.taken[(turn_ - 1) % T::kCrews], (turn_ - 1) / T::kCrews % 2);
  }

  __device__ void pass() { ++turn_; }

  // Calls work(first token) at each stage of the piece.
  template <class Work>
  __device__ void run_through(const Piece& piece, Work work) {
    const Stretch stretch(piece);
    LKV_KEEP_ROLLED
    for (int token = stretch.begin; token < stretch.end; token += T::kStageTokens) {
      work(token);
      stage_.step();
      pass();
    }
  }

  // The same, at those that are one crew's turn. Stepping over the others is faster than testing each.
  template <class Work>
  __device__ void run_through(const Piece& piece, uint32_t own_crew, Work work) {
    const Stretch stretch(piece);
    int token = stretch.begin;
    const auto skip = [&](int stages) {
      stage_.step(stages);
      turn_ += stages;
      token += stages * T::kStageTokens;
    };
    if (crew() != own_crew && token < stretch.end) skip(1);
    LKV_KEEP_ROLLED
    while (token < stretch.end) {
      work(token);
      skip(token + T::kStageTokens < stretch.end ? T::kCrews : 1);
    }
  }

 private:
  Cursor<T::kStages> stage_;
  uint32_t turn_ = 0;
};

}  // namespace lkv::cuda::portable
