// The portable kernel's shared memory: what it holds, and the layout of each tile. All byte offsets are in this file.
#pragma once

#include <type_traits>

#include "cuda/decode/portable/traits.cuh"
#include "cuda/decode/tile.cuh"

namespace lkv::cuda::portable {

constexpr int kSharedBytes = 101376;  // all that a block may have on sm_86, 89 and 120

// ---- A stage of the pipeline

// (token, byte) of a stage's cache rows. Two rules keep the consumers' loads free of bank conflicts. A value warp reads
// 32 bytes of every second token at once, so those rows lie an odd multiple of 32 bytes apart. A score warp reads 64
// bytes of two neighbouring tokens, so the odd tokens follow all the even ones, shifted by 64 bytes.
template <class T>
struct RowLayout {
  static constexpr int kRowBytes = T::kLatentBytes + T::kRopeBytes;
  static constexpr int kStride = kRowBytes | 32;
  static constexpr int kBytes = T::kStageTokens * kStride + (kStride > kRowBytes ? 32 : 64);

  __device__ static constexpr uint32_t offset(int token, int byte) {
    return token / 2 * kStride + token % 2 * (T::kStageTokens / 2 * kStride + 64) + byte;
  }
};

// (token, column) of the same rows' latent or rope part.
template <class T, class Codes>
struct CodeLayout {
  __device__ static constexpr uint32_t offset(int token, int column) {
    return RowLayout<T>::offset(token, column * Codes::kBits / 8);
  }
};

// (token group, first or second row, lane) of the weights' residuals, as bf16 pairs. They overwrite the rope parts of
// the stage's first four tokens, which nothing needs once the scores are known.
template <class T>
struct ResidualLayout {
  static_assert(!T::kResiduals || (T::kSteps == 1 && T::kRopeBytes == 32 * sizeof(uint32_t)),
                "a rope part holds one pair for each lane");

  __device__ static constexpr uint32_t offset(int group, int which_row, int lane) {
    return RowLayout<T>::offset(2 * group + which_row, 4 * lane);
  }
};

// (token) of what is added to the scores, which masks absent tokens.
using BiasLayout = Strided<sizeof(float)>;

// A bf16 factor for each token of a stage, ordered so that one 16-byte load gives a value lane all that it needs:
// those of two neighbouring tokens in each token group.
struct alignas(16) Multipliers {
  uint16_t values[32];

  __device__ static constexpr int index(int token) { return token % 8 / 2 * 8 + token / 8 * 2 + token % 2; }
  __device__ uint16_t& at(int token) { return values[index(token)]; }
};

// (index, token) of an array of Multipliers.
struct MultiplierLayout {
  __device__ static constexpr uint32_t offset(int index, int token) {
    return Strided<sizeof(Multipliers), sizeof(uint16_t)>::offset(index, Multipliers::index(token));
  }
};

// A stage's e8m0 scales, as the multipliers that the e2m1 Dequantizer takes. The rope part's blocks come last.
struct MxStageScales {
  Multipliers of_block[(kLatent + kRope) / kMxBlock];
};

// A stage's float32 scales. The scores use them as they are, and the weights as the sum of two bf16 terms.
struct FloatStageScales {
  static_assert(kDsBlock == kQuarter, "a score warp's columns share one scale");

  float of_block[kScoreGroupWarps][32];
  Multipliers terms[kScoreGroupWarps][2];
};

// (block, token) of FloatStageScales::of_block.
using FloatScaleLayout = Strided<32 * sizeof(float), sizeof(float)>;

template <class T>
struct Stage {
  alignas(32) uint8_t rows[RowLayout<T>::kBytes];
  float bias[T::kStageTokens];
  std::conditional_t<T::kMxScales, MxStageScales, std::conditional_t<T::kFloatScales, FloatStageScales, NoBlockScales>>
      scales;
};

// (block, token) of a stage's scales, of whichever kind they are.
template <class T>
using ScaleLayout = std::conditional_t<T::kMxScales, MultiplierLayout, FloatScaleLayout>;

// The two parts of a stage's rows, in any layout that is built on RowLayout.
template <class Layout, class T>
__device__ __forceinline__ SharedTile<Layout> latent_tile(const Stage<T>& stage) {
  return SharedTile<Layout>(stage.rows);
}
template <class Layout, class T>
__device__ __forceinline__ SharedTile<Layout> rope_tile(const Stage<T>& stage) {
  return SharedTile<Layout>(latent_tile<RowLayout<T>>(stage).at(0, T::kLatentBytes));
}

// The tokens of one stage from `first_token` on. With the offsets formed once for all views, the compiler adds a view's
// address where it is needed. Otherwise it holds each sum through the whole stage, and registers are scarce.
template <class T>
struct StageSlice {
  uint32_t rows;
  uint32_t scales;

  __device__ StageSlice(int stage, int first_token) {
    const uint32_t start = stage * sizeof(Stage<T>);
    rows = start + RowLayout<T>::offset(first_token, 0);
    scales = start + ScaleLayout<T>::offset(0, first_token);
  }
};

// A thread's view of the same tile in every stage. It takes one register, and `view[stage]` is a SharedTile.
template <class T, class Layout>
class StagedTile {
 public:
  StagedTile() = default;

  // The view starts at `place` of the first stage's tile.
  template <class... Coordinates>
  __device__ explicit StagedTile(SharedTile<Layout> first, Coordinates... place)
      : stages_(pinned(first.at(place...))) {}

  __device__ SharedTile<Layout> operator[](int stage) const { return SharedTile<Layout>(stages_.at(stage)); }

  // Only for a view of the codes or of the scales.
  __device__ SharedTile<Layout> operator[](StageSlice<T> slice) const {
    constexpr bool kScales = std::is_same_v<Layout, ScaleLayout<T>>;
    return SharedTile<Layout>(stages_.at(0) + (kScales ? slice.scales : slice.rows));
  }

 private:
  SharedTile<Strided<sizeof(Stage<T>)>> stages_;
};

// ---- What the consumers pass to each other

// (k-step, thread of a score group) of the query fragments that TwoTermQuery has no registers for.
using QueryTermLayout = Strided<kScoreGroupThreads * sizeof(uint4), sizeof(uint4)>;

// The view that the same lane has in the other warp of a pair (0 and 1, or 2 and 3). The tile starts shared memory, so
// the two addresses differ in one bit, and the second needs no register.
__device__ __forceinline__ SharedTile<QueryTermLayout> of_paired_warp(SharedTile<QueryTermLayout> terms) {
  return SharedTile<QueryTermLayout>(terms.at(0, 0) ^ QueryTermLayout::offset(0, 32));
}

// (quarter, token group, lane, first or second row) of a score group's partial scores, which are Accumulators.
template <class T>
using ScoreLayout =
    Strided<T::kTokenGroups * 32 * sizeof(Accumulator), 32 * sizeof(Accumulator), sizeof(Accumulator), sizeof(float2)>;

// The online softmax of one row. The sums cover only the tokens of one lane.
struct alignas(16) SoftmaxState {
  float row_max;
  float sum;
  float rounded_sum;  // dividing the output by the weights as they were rounded cancels most of that rounding
  float padding = 0;
};

// (thread of a score group)
using SoftmaxStateLayout = Strided<sizeof(SoftmaxState)>;

// What the value warps get in each turn. Both members are indexed by [first or second row][lane].
template <class T>
struct Weights {
  float row_factors[2][32];                // to multiply the output so far by. Only a quad's first lane has one
  uint32_t pairs[T::kTokenGroups][2][32];  // P, as the A fragments of the output product

  static_assert(sizeof(row_factors) == sizeof(pairs[0]), "kRowFactorGroup addresses them as one more token group");
};

// Weights::pairs as the softmax writes it, by (token group, first or second row, lane), and as ldmatrix reads it, by
// (token group, 16-byte matrix row).
using WeightLayout = Strided<2 * 32 * sizeof(uint32_t), 32 * sizeof(uint32_t), sizeof(uint32_t)>;
using WeightMatrixLayout = Strided<2 * 32 * sizeof(uint32_t), sizeof(uint4)>;

// In those two layouts, the row factors are the token group before the first. So one register addresses both.
constexpr int kRowFactorGroup = -1;

// ---- All of it

template <class T>
struct UnstagedStorage {
  uint4 query_terms[T::kTwoTermQuery ? kQuerySteps * kScoreGroupThreads : 1];  // first, for of_paired_warp
  float4 scores[T::kScoreGroups][kScoreGroupWarps][T::kTokenGroups][32];
  SoftmaxState softmax[T::kScoreGroups > 1 ? kScoreGroupThreads : 1];  // from one score group's turn to the other's
  Weights<T> weights;
  WorkQueue<T::kWarps> work;

  // The mbarriers. There is one buffer of weights, but each score group has its own pair of barriers for it.
  uint64_t stage_full[kMaxStages];
  uint64_t stage_empty[kMaxStages];
  uint64_t weights_full[T::kScoreGroups];
  uint64_t weights_empty[T::kScoreGroups];
};

// As many as fit.
template <class T>
constexpr int kStages = min<int>((kSharedBytes - sizeof(UnstagedStorage<T>)) / sizeof(Stage<T>), kMaxStages);

template <class T>
struct SharedStorage : UnstagedStorage<T> {
  static_assert(kStages<T> >= T::kProducers, "each producer fills a stage of its own");

  Stage<T> stages[kStages<T>];
};

}  // namespace lkv::cuda::portable
