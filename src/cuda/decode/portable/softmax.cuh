// The running softmax. Each score warp takes four rows, and each lane two tokens of one of them in every step.
#pragma once

#include "cuda/decode/portable/layout.cuh"

namespace lkv::cuda::portable {

// A lane's two scores are those that lane `source` of the product has, in this group of a step and this row.
struct Seat {
  int source;
  int group;
  int which_row;
  int row;

  __device__ explicit Seat(Worker worker)
      : source(8 * worker.part + worker.lane / 2 % 8),
        group(worker.lane / 16),
        which_row(worker.lane % 2),
        row(8 * which_row + source / 4) {}

  // One of a row's eight lanes writes for them all.
  __device__ static bool speaks() { return (lane_index() & 0b10110) == 0; }
  __device__ static float row_max(float value) { return max_over_lanes(max_over_lanes(value, 2, 8), 16, 32); }
  __device__ static float row_sum(float value) { return sum_over_lanes(sum_over_lanes(value, 2, 8), 16, 32); }
};

__device__ __forceinline__ RunningSums no_sums() { return {kNoScore, 0, 0}; }

// Where two score groups keep a lane's sums between turns.
template <class Shared>
__device__ __forceinline__ RunningSums& passed_sums(Shared& shared) {
  return shared.sums[threadIdx.x % kGroupThreads];
}

template <class T>
class Softmax {
  using Shared = typename T::Shared;

 public:
  __device__ Softmax(const Call& call, Shared& shared, const WorkItem& item, int score_group, Worker worker,
                     float factor, RunningSums& sums)
      : factor_(factor), sums_(sums) {
    const Seat seat(worker);
    const int token = kGroupTokens * seat.group + seat.source % 4 * 2;
    const QueryRow query(call, item.job, item.first_row + min(seat.row, item.rows - 1));
    seen_ = query.seen(call.problem, item.job) - token;

    bias_ = pinned_address(&shared.stages[0].bias[token]);
    scores_ = pinned(ptx::shared_address(&shared.scores[score_group][0][seat.group][seat.source]) +
                     seat.which_row * sizeof(float2));
    weights_ = pinned_address(&shared.weights[seat.group][seat.which_row][seat.source]);
    if constexpr (T::kResiduals) {
      residuals_ =
          pinned_address(shared.stages[0].rows + T::residuals_offset(seat.group, seat.which_row) + 4 * seat.source);
    }
    if constexpr (T::kScoreGroups > 1) passed_sums_ = pinned_address(&passed_sums(shared));
  }

  struct Scores {
    float2 of_step[T::kSteps];
    float peak = -INFINITY;
  };

  // Adds up the quarters' products. `stage` is an offset from the first.
  [[nodiscard]] __device__ Scores read_scores(uint32_t stage, int first_token) const {
    Scores scores;
#pragma unroll
    for (int step = 0; step < T::kSteps; ++step) {
      const float2 bias = bias_of(stage, step, seen_ - first_token);
      const float2 products = add_quarters(step);
      const float2 pair = {products.x * factor_ + bias.x, products.y * factor_ + bias.y};
      scores.of_step[step] = pair;
      scores.peak = fmaxf(scores.peak, fmaxf(pair.x, pair.y));
    }
    return scores;
  }

  // Writes the weights, and the factor by which the row's earlier output must shrink.
  __device__ void weigh(const Scores& scores, uint32_t stage) {
    if constexpr (T::kScoreGroups > 1) sums_ = ptx::load_shared<RunningSums>(passed_sums_);
    const float rescale = update_row_max(scores.peak);
#pragma unroll
    for (int step = 0; step < T::kSteps; ++step) {
      const float2 pair = scores.of_step[step];
      write_weights(stage, step, {weight_of(pair.x), weight_of(pair.y)});
    }
    if (Seat::speaks()) ptx::store_shared(weights_ - sizeof(Shared::row_factors), rescale);
    if constexpr (T::kScoreGroups > 1) ptx::store_shared(passed_sums_, sums_);
  }

 private:
  // In powers of two. When the row max moves, the heaviest weight becomes this one, which bf16 holds exactly. It
  // moves again once a weight is kSlack heavier. A lift is added apart, since a huge row max has no bits for it.
  static constexpr float kHeaviest = T::kOperand == Element::kF16 ? 12 : 0;
  static constexpr float kSlack = 3;

  [[nodiscard]] __device__ float weight_of(float score) const {
    return ptx::ex2(T::kQuantized ? (score - sums_.row_max) + kLiftExponent : score - sums_.row_max);
  }

  [[nodiscard]] __device__ float2 bias_of(uint32_t stage, int step, int left) const {
    auto bias = ptx::load_shared<float2>(bias_ + stage + step * kStepTokens * sizeof(float));
    if (left < step * kStepTokens + 1) bias.x -= INFINITY;
    if (left < step * kStepTokens + 2) bias.y -= INFINITY;
    return bias;
  }

  [[nodiscard]] __device__ float2 add_quarters(int step) const {
    float2 parts[kGroupWarps];
#pragma unroll
    for (int i = 0; i < kGroupWarps; ++i) {
      parts[i] = ptx::load_shared<float2>(scores_ + (i * T::kGroups + 2 * step) * sizeof(Shared::scores[0][0][0]));
    }
    return {(parts[0].x + parts[1].x) + (parts[2].x + parts[3].x),
            (parts[0].y + parts[1].y) + (parts[2].y + parts[3].y)};
  }

  __device__ float update_row_max(float peak) {
    if (!__any_sync(kAllLanes, peak - sums_.row_max > kHeaviest + kSlack)) return 1;
    const float before = sums_.row_max;
    sums_.row_max = fmaxf(before, __fadd_ru(Seat::row_max(peak), -kHeaviest));
    const float rescale = before == kNoScore ? 1 : ptx::ex2(before - sums_.row_max);  // no output yet
    sums_.sum *= rescale;
    sums_.rounded_sum *= rescale;
    return rescale;
  }

  __device__ void write_weights(uint32_t stage, int step, float2 weights) {
    const uint32_t rounded = pair_from_floats<T::kOperand>(weights.x, weights.y);
    ptx::store_shared(weights_ + 2 * step * sizeof(Shared::weights[0]), rounded);
    float2 terms = floats_from_pair<T::kOperand>(rounded);
    if constexpr (T::kResiduals) {
      const bool underflows = fminf(weights.x, weights.y) < kF16LeastNormal;
      ptx::store_shared(residuals_ + stage, underflows ? weight_residuals(weights, rounded) : 0);
      if (underflows) terms = weights;
    }
    sums_.rounded_sum += terms.x + terms.y;
    sums_.sum += weights.x + weights.y;
  }

  float factor_;  // takes a product to a score, in base 2
  RunningSums& sums_;
  int seen_;       // how many tokens the row sees, less the lane's place in a stage
  uint32_t bias_;  // addresses
  uint32_t scores_;
  uint32_t weights_;
  uint32_t residuals_ = 0;
  uint32_t passed_sums_ = 0;
};

// Writes the rows' log-sums, and leaves the value warps the factors that normalize the output.
template <class T>
__device__ __forceinline__ void finish_softmax(const Call& call, typename T::Shared& shared, const QueuedItem& queued,
                                               Worker worker, RunningSums sums) {
  if constexpr (T::kScoreGroups > 1) {
    sums = passed_sums(shared);
    passed_sums(shared) = no_sums();
  }
  constexpr float kLift = T::Latent::kLift;
  const Problem& problem = call.problem;
  const WorkItem& item = queued.item;
  const Seat seat(worker);
  const float sum = Seat::row_sum(sums.sum) / kLift;
  const float rounded_sum = Seat::row_sum(sums.rounded_sum) / kLift;
  if (!Seat::speaks() || seat.row >= item.rows) return;

  const QueryRow row(call, item.job, item.first_row + seat.row);
  const RowTotal total(problem, item, row.head, sums.row_max, sum);
  const float correction = rounded_sum == 0 ? 1 : sum * ptx::rcp(rounded_sum);
  shared.row_factors[seat.which_row][seat.source] =
      total.normalizer * correction * (1 / (kLift * T::Latent::kUnit)) * problem.cache.tensor_scale.get();
  if (item.whole()) {
    write_lse(problem, row, total.log_sum * kLn2);
  } else {
    const PartialLayout layout = partial_layout(problem);
    uint8_t* slot = call.partials + queued.slot * layout.bytes();
    reinterpret_cast<float*>(slot + layout.log_sums())[seat.row] = total.log_sum;
  }
}

}  // namespace lkv::cuda::portable
