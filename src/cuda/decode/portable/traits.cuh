// The portable kernel's sizes, and the part that each thread plays. docs/portable-kernel.md has the design.
#pragma once

#include "cuda/decode/portable/dequantize.cuh"
#include "cuda/decode/portable/portable.hpp"
#include "cuda/decode/work_queue.cuh"

namespace lkv::cuda::portable {

// The consumers are the score warps (Q K^T and the softmax) and the value warps (P V). Score warps work in score
// groups: a group takes a whole stage, and each of its warps a quarter of the columns.
constexpr int kScoreGroupWarps = 4;
constexpr int kScoreGroupThreads = 32 * kScoreGroupWarps;
constexpr int kValueWarps = 8;
constexpr int kMaxStages = 5;

// The widths of a row in shared memory. The producers pad narrower rows with zeros.
constexpr int kLatent = 512;
constexpr int kRope = 64;
constexpr int kQuarter = kLatent / kScoreGroupWarps;

// An octet is eight neighbouring values of a row. A score lane holds this many of a query row's latent part.
constexpr int kLaneOctets = kQuarter / 32;

// Each octet takes two mma k-steps, and the rope part adds one octet.
constexpr int kQuerySteps = 2 * (kLaneOctets + 1);

// An m16n8k16 mma covers a token group in the score product (its n), and a step in the output product (its k).
constexpr int kGroupTokens = 8;
constexpr int kStepTokens = 2 * kGroupTokens;

enum NamedBarrier : uint8_t {
  kConsumerBarrier,
  kScoresBarrier,  // and the next: one for each score group, passed once its four partial scores are in shared memory
};

template <Format Id>
struct Traits : FormatTraits<Id> {
  using Cache = FormatTraits<Id>;
  using Latent = Dequantizer<typename Cache::Latent>;
  using Rope = Dequantizer<typename Cache::Rope>;
  static constexpr Element kOperand = Latent::kOperand;

  // fp16 weights can underflow, so what they lose is multiplied separately. residual.cuh says how.
  static constexpr bool kResiduals = kOperand == Element::kF16;

  // Scaled e2m1 codes need bf16's range, so an fp16 query must be split into two bf16 terms to meet them.
  static constexpr bool kTwoTermQuery = Latent::kCodec == Codec::kE2m1;

  static constexpr int kLatentBytes = kLatent * Latent::kBits / 8;
  static constexpr int kRopeBytes = kRope * Rope::kBits / 8;

  static constexpr int kStageTokens = Cache::kQuantized ? 32 : 16;
  static constexpr int kTokenGroups = kStageTokens / kGroupTokens;
  static constexpr int kSteps = kStageTokens / kStepTokens;

  // A quantized cache is bound by dequantization rather than memory, so two score groups take alternate stages. That
  // leaves room for three producers, since more than 20 warps would have too few registers each.
  static constexpr int kScoreGroups = Cache::kQuantized ? 2 : 1;
  static constexpr int kScoreWarps = kScoreGroups * kScoreGroupWarps;
  static constexpr int kConsumerWarps = kScoreWarps + kValueWarps;
  static constexpr int kProducers = kScoreGroups == 2 ? 3 : kMaxStages;
  static constexpr int kWarps = kConsumerWarps + kProducers + 1;  // the last runs the tile scheduler
};

// A consumer thread's place in the mma fragments. Four neighbouring lanes are a quad, which holds two query rows.
struct Consumer {
  int part;  // which share of the columns its warp has
  int lane;

  // The calling thread, in a role that divides the columns among `warps` warps. pinned() hides the thread index from
  // the compiler, which would otherwise compute what follows from it early, and hold that through the main loop.
  __device__ static Consumer of_role(uint32_t warps) {
    const uint32_t thread = pinned(threadIdx.x);
    return {static_cast<int>(thread / 32 % warps), static_cast<int>(thread % 32)};
  }

  [[nodiscard]] __device__ int quad() const { return lane / 4; }
  [[nodiscard]] __device__ int quad_lane() const { return lane % 4; }
  [[nodiscard]] __device__ int row(int which) const { return 8 * which + quad(); }
};

// A lane's fragment of a 16 x 8 product: two neighbouring columns of its first row, and then of its second.
using Accumulator = float[4];

// The tokens that a work item covers.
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

}  // namespace lkv::cuda::portable
