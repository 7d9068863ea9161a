// A crew's running softmax. Each warp takes four rows, and each lane two tokens of one of them.
#pragma once

#include "cuda/decode/portable/layout.cuh"

namespace lkv::cuda::portable {

// A lane's two scores are those that lane `source` of the product has, in this half of the tokens and this row.
struct Seat {
  int source;
  int half;
  int which_row;
  int row;

  __device__ explicit Seat(Worker worker)
      : source(8 * worker.quarter + worker.lane / 2 % 8),
        half(worker.lane / 16),
        which_row(worker.lane % 2),
        row(8 * (which_row ^ worker.crew) + source / 4) {}
};

template <class T>
class Softmax {
 public:
  __device__ Softmax(const Call& call, typename T::Shared& shared, const Piece& piece, Worker worker) {
    const Seat seat(worker);
    const Problem& problem = call.problem;
    factor_ = problem.sm_scale * kLog2E * problem.q_scale.get() * problem.cache.tensor_scale.get();
    if constexpr (!T::kFloatScales) factor_ *= T::kRestore;
    const int token = kCrewTokens * worker.crew + 8 * seat.half + seat.source % 4 * 2;
    const QueryRow query(call, piece.job, piece.first_row + smaller(seat.row, piece.rows - 1));
    left_ = query.seen(problem, piece.job) - piece.first_tile * kTileTokens - token;

    const Exchange& exchange = shared.exchanges.of[worker.crew];
    bias_ = kept_address(&shared.stages[0].bias[token]);
    scores_ = kept(ptx::shared_address(&exchange.scores[0][seat.half][seat.source]) + seat.which_row * sizeof(float2));
    weights_ = kept_address(&exchange.weights[0][0][seat.half][seat.which_row][seat.source]);
  }

  // What the next stage adds to the lane's scores. `stage` is its offset from the first.
  __device__ float2 next_bias(uint32_t stage) {
    auto bias = ptx::load_shared<float2>(bias_ + stage);
    if (left_ < 1) bias.x -= INFINITY;
    if (left_ < 2) bias.y -= INFINITY;
    left_ -= kStageTokens;
    return bias;
  }

  // Turns the quarters' products into weights. Returns whether the row's earlier output must shrink.
  __device__ bool weigh(uint32_t stage, float2 bias) {
    const float2 products = add_quarters();
    const float2 scores = {products.x * factor_ + bias.x, products.y * factor_ + bias.y};
    const float shrink = follow(fmaxf(scores.x, scores.y));
    write_weights(stage, {ptx::ex2(scores.x - total_.reference), ptx::ex2(scores.y - total_.reference)});
    ptx::store_shared(weights_ + sizeof(Exchange::weights), shrink);
    return shrink != 1;
  }

  __device__ void write_totals(Seat seat, Total (&totals)[kRows]) const {
    const auto over_row = [](float value) { return sum_over_lanes(sum_over_lanes(value, 2, 8), 16, 32); };
    const Total total{total_.reference, over_row(total_.sum),
                      over_row(T::kFloatScales ? total_.sum : total_.rounded_sum)};
    if (seat.half == 0 && seat.source % 4 == 0) totals[seat.row] = total;
  }

 private:
  using Exchange = typename T::Exchange;

  // In powers of two. When the reference moves, the heaviest weight becomes this one, which bf16 holds exactly. It
  // moves again once a weight is kSlack heavier.
  static constexpr float kHeaviest = T::kQuantized ? kLift : T::kOperand == Element::kF16 ? 12 : 0;
  static constexpr float kSlack = 3;

  [[nodiscard]] __device__ float2 add_quarters() const {
    float2 parts[kCrewWarps];
#pragma unroll
    for (int i = 0; i < kCrewWarps; ++i) parts[i] = ptx::load_shared<float2>(scores_ + i * sizeof(Exchange::scores[0]));
    return {(parts[0].x + parts[1].x) + (parts[2].x + parts[3].x),
            (parts[0].y + parts[1].y) + (parts[2].y + parts[3].y)};
  }

  __device__ float follow(float peak) {
    if (!__any_sync(kAllLanes, peak - total_.reference > kHeaviest + kSlack)) return 1;
    const float before = total_.reference;
    total_.reference = fmaxf(before, __fadd_ru(max_over_lanes(max_over_lanes(peak, 2, 8), 16, 32), -kHeaviest));
    const float shrink = before == kNoScore ? 1 : ptx::ex2(before - total_.reference);  // no output yet
    total_.sum *= shrink;
    total_.rounded_sum *= shrink;
    return shrink;
  }

  __device__ void write_weights(uint32_t stage, float2 weights) {
    if constexpr (T::kFloatScales) {
#pragma unroll
      for (int i = 0; i < T::kWeightSets; ++i) {
        // The scales lie just before the bias, and are laid out as it is.
        const auto scales = ptx::load_shared<float2>(bias_ + stage - (T::kScaleWords - i) * sizeof(T::Stage::bias));
        const float2 scaled = {weights.x * scales.x, weights.y * scales.y};
        const uint32_t rounded = ptx::bf16x2_from_floats(scaled.x, scaled.y);
        ptx::store_shared(weights_ + 2 * i * sizeof(Weights), rounded);
        ptx::store_shared(weights_ + (2 * i + 1) * sizeof(Weights), bf16_remainders(scaled.x, scaled.y, rounded));
      }
    } else {
      const uint32_t rounded = pair_from_floats<T::kOperand>(weights.x, weights.y);
      ptx::store_shared(weights_, rounded);
      const float2 terms = floats_from_pair<T::kOperand>(rounded);
      total_.rounded_sum += terms.x + terms.y;
    }
    total_.sum += weights.x + weights.y;
  }

  float factor_;
  int left_;       // how many tokens the row sees, from the lane's next on
  uint32_t bias_;  // addresses
  uint32_t scores_;
  uint32_t weights_;
  Total total_{kNoScore, 0, 0};
};

}  // namespace lkv::cuda::portable
