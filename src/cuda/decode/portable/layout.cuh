// The portable kernel's sizes and shared memory. docs/portable-kernel.md has its design.
#pragma once

#include <type_traits>

#include "cuda/decode/portable/portable.hpp"
#include "cuda/decode/portable/widen.cuh"
#include "cuda/decode/residual.cuh"
#include "cuda/decode/work_queue.cuh"

namespace lkv::cuda::portable {

constexpr int kSharedBytes = 101376;  // all that a block may have on sm_86, 89 and 120

// A score group of score warps takes a stage at a time, and each of its warps a quarter of the columns.
constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = 32 * kGroupWarps;
constexpr int kValueWarps = 8;
constexpr int kMaxStages = 5;

// Narrower rows are filled up with zeros.
constexpr int kLatent = 512;
constexpr int kRope = 64;
constexpr int kQuarter = kLatent / kGroupWarps;

constexpr int kLaneOctets = kQuarter / 32;          // of one row's latent part, in a score warp
constexpr int kQuerySteps = 2 * (kLaneOctets + 1);  // of the score product, with the rope part's

// The score product takes a group of tokens at a time, and the output product a step.
constexpr int kGroupTokens = 8;
constexpr int kStepTokens = 2 * kGroupTokens;

enum NamedBarrier : uint8_t {
  kWorkerBarrier,
  kScoredBarrier,  // for each score group: its quarters' scores are there
};

// A lane of the matrix instruction meets two query rows, `quad` and the one eight further.
struct Worker {
  int part;  // which of the columns its warp has
  int lane;

  // Nothing derived from a new Worker is worked out ahead, where it would take registers from the main loop.
  __device__ static Worker among(uint32_t warps) {
    const uint32_t thread = pinned(threadIdx.x);
    return {static_cast<int>(thread / 32 % warps), static_cast<int>(thread % 32)};
  }

  [[nodiscard]] __device__ int quad() const { return lane / 4; }
  [[nodiscard]] __device__ int quad_lane() const { return lane % 4; }
  [[nodiscard]] __device__ int row(int which) const { return 8 * which + quad(); }
};

// For the addresses that the main loops use.
__device__ __forceinline__ uint32_t pinned_address(const void* pointer) { return pinned(ptx::shared_address(pointer)); }

// The tokens that a work item takes.
struct TokenRange {
  int begin;
  int end;

  __device__ explicit TokenRange(const WorkItem& item)
      : begin(uniform(item.first_tile * kTileTokens)),
        end(uniform(min(item.end_tile * kTileTokens, item.job.length))) {}
};

__device__ __forceinline__ PartialLayout partial_layout(const Problem& problem) {
  return {kRows, problem.cache.latent_dim / kPacketColumns};
}

// A lane's share of a 16 x 8 product: two neighbouring columns of its first row, and then of its second.
using Sums = float[4];

// One row's softmax, over the tokens of one lane.
struct alignas(16) RunningSums {
  float row_max;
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
  float of_block[kGroupWarps][32];
  Multipliers terms[kGroupWarps][2];
};

template <Format Id>
struct Traits : FormatTraits<Id> {
  using Cache = FormatTraits<Id>;
  using Latent = Widen<typename Cache::Latent>;
  using Rope = Widen<typename Cache::Rope>;
  using Cache::kFloatScales;
  using Cache::kMxScales;
  using Cache::kQuantized;
  static constexpr Element kOperand = Latent::kOperand;
  static constexpr bool kResiduals = kOperand == Element::kF16;

  static constexpr int kLatentBytes = kLatent * Latent::kBits / 8;
  static constexpr int kRopeBytes = kRope * Rope::kBits / 8;

  static constexpr int kStageTokens = kQuantized ? 32 : 16;
  static constexpr int kGroups = kStageTokens / kGroupTokens;
  static constexpr int kSteps = kStageTokens / kStepTokens;

  // Two score groups take turns where memory is not the limit. More than 20 warps would lack registers.
  static constexpr int kScoreGroups = kQuantized ? 2 : 1;
  static constexpr int kScoreWarps = kScoreGroups * kGroupWarps;
  static constexpr int kWorkerWarps = kScoreWarps + kValueWarps;
  static constexpr int kProducers = kScoreGroups == 2 ? 3 : kMaxStages;
  static constexpr int kWarps = kWorkerWarps + kProducers + 1;  // the last walks the schedule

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
    std::conditional_t<kMxScales, MxStageScales, std::conditional_t<kFloatScales, FloatStageScales, NoBlockScales>>
        scales;
  };

  struct Fixed {
    // Of an fp16 query: [step][thread]. It comes first, so that two neighbouring warps' addresses differ in one bit.
    uint4 query_terms[kMxScales ? kQuerySteps * kGroupThreads : 1];
    float4 scores[kScoreGroups][kGroupWarps][kGroups][32];   // each quarter's part, as its lanes have it
    RunningSums sums[kScoreGroups > 1 ? kGroupThreads : 1];  // where the score groups pass them on
    float row_factors[2][32];  // of the output so far. Laid out as weights are, but only for the first lane of a quad
    uint32_t weights[kGroups][2][32];  // the output product's first operand: [first or second row][lane]
    WorkQueue<kWarps> work;
    uint64_t loaded[kMaxStages], drained[kMaxStages];
    uint64_t weighed[kScoreGroups],
        taken[kScoreGroups];  // a score group's weights are there, and the value warps have them
  };

  static constexpr int kStages = min<int>((kSharedBytes - sizeof(Fixed)) / sizeof(Stage), kMaxStages);
  static_assert(kStages >= kProducers);

  struct Shared : Fixed {
    Stage stages[kStages];
  };
  static_assert(sizeof(Shared) <= kSharedBytes);
};

// Each stage is one score group's turn, and so is the end of a work item. Every worker keeps count of them all.
template <class T>
class Turns {
 public:
  [[nodiscard]] __device__ const PipelineState<T::kStages>& stage() const { return stage_; }
  [[nodiscard]] __device__ uint32_t stage_offset() const { return stage_.index * sizeof(typename T::Stage); }
  [[nodiscard]] __device__ uint32_t score_group() const { return turn_ % T::kScoreGroups; }

  __device__ void signal_weighed(typename T::Shared& shared) const { signal(shared.weighed[score_group()]); }
  __device__ void wait_until_weighed(typename T::Shared& shared) const {
    wait(shared.weighed[score_group()], turn_ / T::kScoreGroups % 2);
  }

  // Those of the score group's previous turn, which all its warps have read once they have weighed them.
  __device__ void wait_until_scores_read(typename T::Shared& shared) const {
    wait(shared.weighed[score_group()], (turn_ / T::kScoreGroups % 2) ^ 1);
  }

  // The value warps say that they have taken this turn's weights, and the next turn's score group waits for that.
  __device__ void signal_taken(typename T::Shared& shared) const { signal(shared.taken[score_group()]); }
  __device__ void wait_until_taken(typename T::Shared& shared) const {
    wait(shared.taken[(turn_ - 1) % T::kScoreGroups], (turn_ - 1) / T::kScoreGroups % 2);
  }

  __device__ void pass() { ++turn_; }

  // Calls work(first token) at each stage of the work item.
  template <class Work>
  __device__ void run_through(const WorkItem& item, Work work) {
    const TokenRange range(item);
    LKV_KEEP_ROLLED
    for (int token = range.begin; token < range.end; token += T::kStageTokens) {
      work(token);
      stage_.step();
      pass();
    }
  }

  // The same, at those that are one score group's turn. Stepping over the others is faster than testing each.
  template <class Work>
  __device__ void run_through(const WorkItem& item, uint32_t own_group, Work work) {
    const TokenRange range(item);
    int token = range.begin;
    const auto skip = [&](int stages) {
      stage_.step(stages);
      turn_ += stages;
      token += stages * T::kStageTokens;
    };
    if (score_group() != own_group && token < range.end) skip(1);
    LKV_KEEP_ROLLED
    while (token < range.end) {
      work(token);
      skip(token + T::kStageTokens < range.end ? T::kScoreGroups : 1);
    }
  }

 private:
  PipelineState<T::kStages> stage_;
  uint32_t turn_ = 0;
};

}  // namespace lkv::cuda::portable
