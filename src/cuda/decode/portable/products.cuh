// One warp's two products, over its quarter of the columns. It widens each code once, and uses it for both.
#pragma once

#include "cuda/decode/portable/query.cuh"

namespace lkv::cuda::portable {

// A stage is given by its offset from the first.
template <class T>
class Products {
 public:
  __device__ Products(typename T::Shared& shared, Worker worker) : rope_half_(worker.rope_half()) {
    const typename T::Stage& stage = shared.stages[0];
    const typename T::Exchange& exchange = shared.exchanges.of[worker.crew];
    const int quarter = worker.quarter;
    const int token = worker.first_token() + worker.quad();
    const int c = worker.quad_lane();
    const uint32_t row = ptx::shared_address(stage.rows) + T::row_offset(token);
    latent_ = kept(row + worker.column<Latent>(0) * Latent::kBits / 8);
    rope_ = kept(row + T::row_offset(8) * rope_half_ + T::kLatentBytes + (worker.rope_column() / 8 + c) * Rope::kBits);
    if constexpr (T::kMxScales) scale_ = kept(ptx::shared_address(&stage.scales[quarter][token]) + c);
    if constexpr (T::kFloatScales) scale_ = kept_address(&stage.scales[quarter][worker.first_token() + 2 * c]);
    if constexpr (Rope::kBits == 4) {
      rope_scale_ = kept(ptx::shared_address(&stage.scales[kCrewWarps][token + 8 * rope_half_]) +
                         worker.rope_column() / kMxBlock);
    }
    scores_ = kept_address(&exchange.scores[quarter][0][worker.lane]);
    const uint32_t weights = ptx::shared_address(exchange.weights[quarter % T::kWeightSets]);
    weights_at_ = kept(weights + 16 * worker.lane);
  }

  // Takes hold of the crew's tokens, and leaves this quarter's part of their scores in the exchange.
  __device__ void score(const Query<T>& query, uint32_t stage) {
    Scores scores = {};
    Codes codes[2];
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if (octet % kLoadOctets == 0) load_codes(stage, octet, codes);
      if (octet == 0 && !T::kFloatScales) add_rope(query.rope(0), stage, scores);
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        widen<Latent>(codes[which].words + octet % kLoadOctets * Latent::kBits / 4, codes[which].scale,
                      held_[octet][which]);
      }
      add_latent(query.latent(0, octet), octet, scores);
    }
    if (query.has_second_term()) {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) add_latent(query.latent(1, octet), octet, scores);
      if constexpr (!T::kFloatScales) add_rope(query.rope(1), stage, scores);
    }
    if constexpr (T::kFloatScales) {
      apply_scales(stage, scores);
      add_rope(query.rope(0), stage, scores);
      if (query.has_second_term()) add_rope(query.rope(1), stage, scores);
    }
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const Sums& sums = scores[which];
      ptx::store_shared(scores_ + which * 32 * sizeof(float4), float4{sums[0], sums[1], sums[2], sums[3]});
    }
  }

  // From pairs of columns to pairs of tokens. The output product then gives each lane the columns that it loaded.
  __device__ void transpose() {
#pragma unroll
    for (int i = 0; i < 8 * kOctets; ++i) {
      uint32_t& pair = held_[i / 8][i % 2][i / 2 % 4];
      pair = ptx::movmatrix(pair);
    }
  }

  __device__ void take_weights() {
#pragma unroll
    for (int i = 0; i < T::kWeightTerms; ++i) ptx::ldmatrix(weights_[i], weights_at_ + i * sizeof(Weights));
  }

  __device__ void shrink_output(const typename T::Exchange& exchange) {
    const float shrinks[2] = {exchange.shrinks[0][0][lane_index()], exchange.shrinks[0][1][lane_index()]};
#pragma unroll
    for (int i = 0; i < 16 * kOctets; ++i) out[i / 16][i / 4 % 4][i % 4] *= shrinks[i / 2 % 2];
  }

  __device__ void add_values() {
#pragma unroll
    for (int i = 0; i < 4 * kOctets; ++i) {
      const uint32_t values[2] = {held_[i / 4][0][i % 4], held_[i / 4][1][i % 4]};
#pragma unroll
      for (const Pairs& term : weights_) ptx::mma<T::kOperand>(out[i / 4][i % 4], term, values);
    }
  }

  [[nodiscard]] __device__ bool met_nan() const { return (nan_marks_ & Widen<E4m3Codes>::kNanMarks) != 0; }

  Output out = {};

 private:
  using Latent = typename T::Latent;
  using Rope = typename T::Rope;
  using Pairs = uint32_t[4];
  using Scores = Sums[2];  // by half of the tokens
  static constexpr int kLoadOctets = 16 / Latent::kBits;

  struct Codes {
    uint32_t words[4];
    uint32_t scale = 0;
  };

  __device__ void load_codes(uint32_t stage, int octet, Codes (&codes)[2]) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      load_words(codes[which].words, latent_ + stage + which * T::row_offset(8) + octet / kLoadOctets * 64);
      if constexpr (T::kMxScales) codes[which].scale = ptx::load_shared<uint8_t>(scale_ + stage + 32 * which);
    }
  }

  template <class Part>
  __device__ void widen(const uint32_t* octet, uint32_t scale, Pairs& pairs) {
    Part::pairs(octet, scale, pairs);
    if constexpr (Part::kBits == 8) nan_marks_ |= Part::nan_marks(octet[0]) | Part::nan_marks(octet[1]);
  }

  __device__ static void multiply(const QueryOperands& query, const Pairs& pairs, Sums& sums) {
    ptx::mma<T::kOperand>(sums, query.steps[0], {pairs[0], pairs[1]});
    ptx::mma<T::kOperand>(sums, query.steps[1], {pairs[2], pairs[3]});
  }

  __device__ void add_latent(const QueryOperands& query, int octet, Scores& scores) const {
    multiply(query, held_[octet][0], scores[0]);
    multiply(query, held_[octet][1], scores[1]);
  }

  __device__ void add_rope(const QueryOperands& query, uint32_t stage, Scores& scores) {
    uint32_t words[Rope::kBits / 4];
    Pairs pairs;
    load_words(words, rope_ + stage);
    widen<Rope>(words, Rope::kBits == 4 ? ptx::load_shared<uint8_t>(rope_scale_ + stage) : 0, pairs);
    if (rope_half_ == 0) {
      multiply(query, pairs, scores[0]);
    } else {
      multiply(query, pairs, scores[1]);
    }
  }

  // A quarter is one of fp8_ds_mla's blocks.
  __device__ void apply_scales(uint32_t stage, Scores& scores) const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const auto scales = ptx::load_shared<float2>(scale_ + stage + 32 * which);
#pragma unroll
      for (int i = 0; i < 4; ++i) scores[which][i] *= (i % 2 == 0 ? scales.x : scales.y) * T::kRestore;
    }
  }

  int rope_half_;
  Pairs held_[kOctets][2];  // of the lane's first and second token
  Pairs weights_[T::kWeightTerms];
  uint32_t nan_marks_ = 0;
  uint32_t latent_;  // the addresses of the lane's first token, in the first stage
  uint32_t rope_;
  uint32_t scale_ = 0;
  uint32_t rope_scale_ = 0;
  uint32_t scores_;
  uint32_t weights_at_;
};

}  // namespace lkv::cuda::portable
