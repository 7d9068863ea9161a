// The online softmax, which turns scores into the weights P. Each score warp takes four rows. Eight lanes share a row,
// and each takes two of its tokens in every step.
#pragma once

#include "cuda/decode/portable/tiles.cuh"
#include "cuda/decode/residual.cuh"

namespace lkv::cuda::portable {

// Which two scores of a step a lane takes. They are half of an Accumulator of the score product.
struct SoftmaxLane {
  int source;     // the lane that held them in the score product, and needs their weights in the output product
  int group;      // the step's first or second token group
  int which_row;  // the source lane's first or second row
  int row;        // of the block's 16

  __device__ explicit SoftmaxLane(Consumer consumer)
      : source(8 * consumer.part + consumer.lane / 2 % 8),
        group(consumer.lane / 16),
        which_row(consumer.lane % 2),
        row(8 * which_row + source / 4) {}

  // A row's eight lanes differ in bits 1, 2 and 4 of their index. The first of them writes the row's results.
  __device__ static bool leads_row() { return (lane_index() & 0b10110) == 0; }
  __device__ static float row_max(float value) { return max_over_lanes(max_over_lanes(value, 2, 8), 16, 32); }
  __device__ static float row_sum(float value) { return sum_over_lanes(sum_over_lanes(value, 2, 8), 16, 32); }
};

__device__ __forceinline__ SoftmaxState empty_state() { return {kNoScore, 0, 0}; }

// With two score groups, a lane's state goes from one to the other through shared memory.
template <class Shared>
__device__ __forceinline__ SoftmaxState& shared_state(Shared& shared) {
  return shared.softmax[threadIdx.x % kScoreGroupThreads];
}

template <class T>
class Softmax {
 public:
  __device__ Softmax(const Call& call, SharedStorage<T>& shared, const WorkItem& item, int score_group,
                     Consumer consumer, float factor, SoftmaxState& state)
      : factor_(factor), state_(state) {
    const SoftmaxLane place(consumer);
    const int token = kGroupTokens * place.group + place.source % 4 * 2;
    const QueryRow query(call, item.job, item.first_row + min(place.row, item.rows - 1));
    seen_ = query.seen(call.problem, item.job) - token;

    const Stage<T>& stage = shared.stages[0];
    bias_ = Bias(SharedTile<BiasLayout>(stage.bias), token);
    scores_ = PartialScores(shared.scores[score_group]).from(0, place.group, place.source, place.which_row).pinned();
    weights_ = WeightPairs(shared.weights.pairs).from(place.group, place.which_row, place.source).pinned();
    if constexpr (T::kResiduals) {
      residuals_ = Residuals(rope_tile<ResidualLayout<T>>(stage), place.group, place.which_row, place.source);
    }
    if constexpr (T::kScoreGroups > 1) shared_state_ = State(&shared_state(shared)).pinned();
  }

  struct Scores {
    float2 of_step[T::kSteps];
    float max = -INFINITY;
  };

  // Adds up the quarters' partial scores, and then scales and masks them.
  [[nodiscard]] __device__ Scores read_scores(int stage, int first_token) const {
    Scores scores;
#pragma unroll
    for (int step = 0; step < T::kSteps; ++step) {
      const float2 bias = bias_of(stage, step, seen_ - first_token);
      const float2 products = add_quarters(step);
      const float2 pair = {products.x * factor_ + bias.x, products.y * factor_ + bias.y};
      scores.of_step[step] = pair;
      scores.max = fmaxf(scores.max, fmaxf(pair.x, pair.y));
    }
    return scores;
  }

  // One step of the online softmax. Writes the weights, and the factor that rescales the row's output so far.
  __device__ void update(const Scores& scores, int stage) {
    if constexpr (T::kScoreGroups > 1) state_ = shared_state_.load<SoftmaxState>(0);
    const float rescale = update_row_max(scores.max);
#pragma unroll
    for (int step = 0; step < T::kSteps; ++step) {
      const float2 pair = scores.of_step[step];
      write_weights(stage, step, {weight_of(pair.x), weight_of(pair.y)});
    }
    if (SoftmaxLane::leads_row()) weights_.store(rescale, kRowFactorGroup, 0, 0);
    if constexpr (T::kScoreGroups > 1) shared_state_.store(state_, 0);
  }

 private:
  using Bias = StagedTile<T, BiasLayout>;
  using PartialScores = SharedTile<ScoreLayout<T>>;
  using WeightPairs = SharedTile<WeightLayout>;
  using Residuals = StagedTile<T, ResidualLayout<T>>;
  using State = SharedTile<SoftmaxStateLayout>;

  // The row max is updated lazily, so that most stages need no reduction and no rescale. An update makes the largest
  // weight 2^kHeaviest, which is exact in 16 bits, and for fp16 leaves more range below it. The next update comes when
  // a weight is more than 2^kSlack times that.
  static constexpr float kHeaviest = T::kOperand == Element::kF16 ? 12 : 0;
  static constexpr float kSlack = 3;

  // The lift is added after the subtraction. Folded into a huge row max, it would be lost to rounding.
  [[nodiscard]] __device__ float weight_of(float score) const {
    return ptx::ex2(T::kQuantized ? (score - state_.row_max) + kLiftExponent : score - state_.row_max);
  }

  // The producer's mask, and the row's own: it sees only `left` tokens, counted from the lane's first in this stage.
  [[nodiscard]] __device__ float2 bias_of(int stage, int step, int left) const {
    auto bias = bias_[stage].template load<float2>(step * kStepTokens);
    if (left < step * kStepTokens + 1) bias.x -= INFINITY;
    if (left < step * kStepTokens + 2) bias.y -= INFINITY;
    return bias;
  }

  [[nodiscard]] __device__ float2 add_quarters(int step) const {
    float2 parts[kScoreGroupWarps];
#pragma unroll
    for (int i = 0; i < kScoreGroupWarps; ++i) parts[i] = scores_.template load<float2>(i, 2 * step, 0, 0);
    return {(parts[0].x + parts[1].x) + (parts[2].x + parts[3].x),
            (parts[0].y + parts[1].y) + (parts[2].y + parts[3].y)};
  }

  // Returns the rescale factor. It is 1 for a row without a score so far, whose output is still zero.
  __device__ float update_row_max(float lane_max) {
    if (!__any_sync(kAllLanes, lane_max - state_.row_max > kHeaviest + kSlack)) return 1;
    const float before = state_.row_max;
    state_.row_max = fmaxf(before, __fadd_ru(SoftmaxLane::row_max(lane_max), -kHeaviest));
    const float rescale = before == kNoScore ? 1 : ptx::ex2(before - state_.row_max);
    state_.sum *= rescale;
    state_.rounded_sum *= rescale;
    return rescale;
  }

  __device__ void write_weights(int stage, int step, float2 weights) {
    const uint32_t rounded = pair_from_floats<T::kOperand>(weights.x, weights.y);
    weights_.store(rounded, 2 * step, 0, 0);
    float2 terms = floats_from_pair<T::kOperand>(rounded);
    if constexpr (T::kResiduals) {
      const bool underflows = fminf(weights.x, weights.y) < kF16LeastNormal;
      residuals_[stage].store(underflows ? weight_residuals(weights, rounded) : 0, 0, 0, 0);
      if (underflows) terms = weights;
    }
    state_.rounded_sum += terms.x + terms.y;
    state_.sum += weights.x + weights.y;
  }

  float factor_;  // takes a product to a score, in base 2
  SoftmaxState& state_;
  int seen_;  // how many tokens the row sees, less the index of the lane's first token in a stage

  // Each view starts at the lane's own place.
  Bias bias_;
  PartialScores scores_;
  WeightPairs weights_;
  Residuals residuals_;
  State shared_state_;
};

// The score warps' half of the epilogue. It writes each row's log-sum-exp, to `lse` or to the split-KV workspace, and
// gives the value warps the factors that normalize the output.
template <class T>
__device__ __forceinline__ void softmax_epilogue(const Call& call, SharedStorage<T>& shared, const QueuedItem& queued,
                                                 Consumer consumer, SoftmaxState state) {
  if constexpr (T::kScoreGroups > 1) {
    state = shared_state(shared);
    shared_state(shared) = empty_state();
  }
  constexpr float kLift = T::Latent::kLift;
  const Problem& problem = call.problem;
  const WorkItem& item = queued.item;
  const SoftmaxLane place(consumer);
  const float sum = SoftmaxLane::row_sum(state.sum) / kLift;
  const float rounded_sum = SoftmaxLane::row_sum(state.rounded_sum) / kLift;
  if (!SoftmaxLane::leads_row() || place.row >= item.rows) return;

  const QueryRow row(call, item.job, item.first_row + place.row);
  const RowTotal total(problem, item, row.head, state.row_max, sum);
  const float correction = rounded_sum == 0 ? 1 : sum * ptx::rcp(rounded_sum);
  shared.weights.row_factors[place.which_row][place.source] =
      total.normalizer * correction * (1 / (kLift * T::Latent::kUnit)) * problem.cache.tensor_scale.get();
  if (item.whole()) {
    write_lse(problem, row, total.log_sum * kLn2);
  } else {
    const PartialLayout layout = partial_layout(problem);
    uint8_t* slot = call.partials + queued.slot * layout.bytes();
    reinterpret_cast<float*>(slot + layout.log_sums())[place.row] = total.log_sum;
  }
}

}  // namespace lkv::cuda::portable
