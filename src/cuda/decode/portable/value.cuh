// The value warps, the last consumers of a stage. Each multiplies the weights with 64 of its columns (P V), and writes
// those columns of the output in its epilogue.
#pragma once

#include "cuda/decode/portable/consumer_pipeline.cuh"
#include "cuda/decode/residual.cuh"
#include "cuda/ptx/matrix.cuh"

namespace lkv::cuda::portable {

constexpr int kValueColumns = kLatent / kValueWarps;

// A warp's output is eight mma tiles of eight columns each. The two classes below load a stage's codes, and assign the
// columns to those tiles so that a lane ends up with whole packets of the output, which it can store without shuffles.
using Output = Accumulator[8];

// For 8-bit and 16-bit codes. A quad loads one octet of every token, and each of its values goes to a different mma.
template <class T>
class OctetCodes {
 public:
  __device__ OctetCodes(const Stage<T>& stage, Consumer consumer)
      : codes_(latent_tile<Layout>(stage), 2 * consumer.quad_lane(),
               kValueColumns * consumer.part + 8 * consumer.quad()) {}

  __device__ void load(int stage) {
#pragma unroll
    for (int i = 0; i < 2 * T::kTokenGroups; ++i) {
      load_words(words_[i / 2][i % 2], codes_[stage].at(i / 2 * kGroupTokens + i % 2, 0));
    }
  }

  // The operands of one token group, for mma tiles 4 * `half` to 4 * `half` + 3.
  __device__ void dequantize(int group, int half, Pairs& pairs) const {
    Latent::across_tokens(words_[group][0], words_[group][1], half, pairs);
  }

  // A lane holds two packets of each row. These give packet `i`'s index among the warp's, and its value `k`.
  __device__ static int packet(Consumer consumer, int i) { return 2 * consumer.quad_lane() + i; }
  __device__ static float value(const Output& out, int which_row, int i, int k) { return out[k][2 * which_row + i]; }

 private:
  using Latent = typename T::Latent;
  using Layout = CodeLayout<T, Latent>;

  StagedTile<T, Layout> codes_;
  uint32_t words_[T::kTokenGroups][2][Latent::kBits / 4];  // of two neighbouring tokens
};

// For e2m1 codes. A transposing ldmatrix gives a lane four codes of two tokens, from each of the warp's two blocks.
template <class T>
class BlockCodes {
 public:
  __device__ BlockCodes(const Stage<T>& stage, Consumer consumer)
      : codes_(latent_tile<Layout>(stage), consumer.lane, kValueColumns * consumer.part),
        scales_(SharedTile<MultiplierLayout>(stage.scales.of_block), 2 * consumer.part, 2 * consumer.quad_lane()) {}

  __device__ void load(int stage) {
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      ptx::ldmatrix_transposed(words_[block], codes_[stage].at(0, block * kMxBlock));
      load_words(multipliers_[block], scales_[stage].at(block, 0));
    }
  }

  __device__ void dequantize(int group, int half, Pairs& pairs) const {
    T::Latent::along_row(&words_[half][group], multipliers_[half][group], pairs);
  }

  __device__ static int packet(Consumer consumer, int i) { return 4 * i + consumer.quad_lane(); }
  __device__ static float value(const Output& out, int which_row, int i, int k) {
    return out[4 * i + k % 4][2 * which_row + k / 4];
  }

 private:
  using Layout = CodeLayout<T, typename T::Latent>;

  StagedTile<T, Layout> codes_;
  StagedTile<T, MultiplierLayout> scales_;
  uint32_t words_[2][T::kTokenGroups];
  uint32_t multipliers_[2][T::kTokenGroups];
};

// One warp's columns of P V, accumulated over a work item.
template <class T>
class ValueProduct {
 public:
  __device__ ValueProduct(SharedStorage<T>& shared, Consumer consumer)
      : codes_(shared.stages[0], consumer),
        weight_tile_(WeightTile(shared.weights.pairs).from(0, consumer.lane).pinned()) {
    const Stage<T>& stage = shared.stages[0];
    if constexpr (T::kResiduals) {
      // ldmatrix takes the address of one matrix row from each lane, and such a row holds the pairs of one quad.
      const int lane = consumer.lane;
      residual_tile_ = ResidualTile(rope_tile<ResidualLayout<T>>(stage), lane / 16, lane / 8 % 2, lane % 8 * 4);
    }
    if constexpr (T::kFloatScales) {
      const SharedTile<MultiplierLayout> terms(stage.scales.terms[kValueColumns * consumer.part / kQuarter]);
      scale_tile_ = ScaleTile(terms, 0, 2 * consumer.quad_lane());
    }
  }

  __device__ void load_weights() {
#pragma unroll
    for (int step = 0; step < T::kSteps; ++step) {
      ptx::ldmatrix(weights_[step], weight_tile_.at(2 * step, 0));
    }
  }

  // Each of the first 16 lanes reads one row's factor. The others read weights, so their votes are ignored.
  [[nodiscard]] __device__ bool must_rescale() const {
    const auto factor = weight_tile_.load<float>(kRowFactorGroup, 0);
    return __ballot_sync(kAllLanes, factor != 1) % (1U << kRows) != 0;
  }

  __device__ void rescale(float2 factors) {
#pragma unroll
    for (int i = 0; i < 4 * 8; ++i) out_[i / 4][i % 4] *= i % 4 < 2 ? factors.x : factors.y;
  }

  __device__ void load_stage(int stage) {
    codes_.load(stage);
    if constexpr (T::kResiduals) ptx::ldmatrix(residuals_, residual_tile_[stage].at(0, 0, 0));
    if constexpr (T::kFloatScales) {
#pragma unroll
      for (int term = 0; term < 2; ++term) load_words(scales_[term], scale_tile_[stage].at(term, 0));
    }
  }

  __device__ void accumulate() {
#pragma unroll
    for (int step = 0; step < T::kSteps; ++step) {
      uint32_t second_term[4];
      if constexpr (T::kFloatScales) scale_weights(step, second_term);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Pairs pairs[2];
        codes_.dequantize(2 * step, half, pairs[0]);
        codes_.dequantize(2 * step + 1, half, pairs[1]);
        multiply(weights_[step], pairs, half);
        if constexpr (T::kFloatScales) multiply(second_term, pairs, half);
      }
    }
    if constexpr (T::kResiduals) add_residuals();
  }

  // Normalizes the rows. A whole request's go to the output, and a split's to its slot in the split-KV workspace.
  __device__ void epilogue(const Call& call, const QueuedItem& queued, Consumer consumer, float2 factors) const {
    const Problem& problem = call.problem;
    const WorkItem& item = queued.item;
    // Without uniform(), the compiler would compute this once and hold it in registers through the main loop.
    const PartialLayout layout{kRows, uniform(partial_layout(problem).row_packets)};
    const int first = kValueColumns / kPacketColumns * consumer.part;
    if (first >= layout.row_packets) return;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int row = consumer.row(which);
      if (row >= item.rows) return;
      const float factor = which == 0 ? factors.x : factors.y;
      Columns packets[2];
#pragma unroll
      for (int i = 0; i < 2 * kPacketColumns; ++i) packets[i % 2][i / 2] = Codes::value(out_, which, i % 2, i / 2);
      if (item.whole()) {
        uint8_t* out = QueryRow(call, item.job, item.first_row + row).in(problem.out);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          gpu::write_output<Warp>(problem.out_type, out, first + Codes::packet(consumer, i), packets[i], factor);
        }
      } else {
        uint8_t* slot = call.partials + queued.slot * layout.bytes();
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          gpu::write_partial<Warp>(slot, layout, row * layout.row_packets + first + Codes::packet(consumer, i),
                                   packets[i], factor);
        }
      }
    }
  }

 private:
  using Codes = std::conditional_t<T::Latent::kCodec == Codec::kE2m1, BlockCodes<T>, OctetCodes<T>>;
  using WeightTile = SharedTile<WeightMatrixLayout>;
  using ScaleTile = StagedTile<T, MultiplierLayout>;
  using ResidualTile = StagedTile<T, ResidualLayout<T>>;

  __device__ void add_residuals() {
    if (!__any_sync(kAllLanes, (residuals_[0] | residuals_[1] | residuals_[2] | residuals_[3]) != 0)) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Pairs pairs[2];
      codes_.dequantize(0, half, pairs[0]);
      codes_.dequantize(1, half, pairs[1]);
#pragma unroll
      for (int i = 0; i < 4; ++i) add_residual_product(out_[4 * half + i], residuals_, {pairs[0][i], pairs[1][i]});
    }
  }

  // Folds float32 block scales into the weights. A scale need not be a power of two, so the product doesn't fit one
  // bf16, and `second_term` gets the remainder.
  __device__ void scale_weights(int step, uint32_t (&second_term)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t plain = weights_[step][i];
      const int group = 2 * step + i / 2;
      weights_[step][i] = ptx::mul_bf16x2(plain, scales_[0][group]);
      const uint32_t left_out = ptx::fma_bf16x2(plain, scales_[0][group], weights_[step][i] ^ 0x80008000U);
      second_term[i] = ptx::fma_bf16x2(plain, scales_[1][group], left_out);
    }
  }

  __device__ void multiply(const uint32_t (&weights)[4], const Pairs (&pairs)[2], int half) {
#pragma unroll
    for (int i = 0; i < 4; ++i) ptx::mma<T::kOperand>(out_[4 * half + i], weights, {pairs[0][i], pairs[1][i]});
  }

  Codes codes_;
  Output out_ = {};
  uint32_t weights_[T::kSteps][4];
  uint32_t residuals_[4];
  uint32_t scales_[2][T::kTokenGroups];  // by term
  WeightTile weight_tile_;
  ScaleTile scale_tile_;
  ResidualTile residual_tile_;
};

template <class T>
__device__ __forceinline__ void run_value_warp(const Call& call, SharedStorage<T>& shared) {
  const auto row_factors = [&] {
    const int first_lane = 4 * Consumer::of_role(kValueWarps).quad();
    return float2{shared.weights.row_factors[0][first_lane], shared.weights.row_factors[1][first_lane]};
  };
  ConsumerPipeline<T> pipeline;
  for_each_work_item(shared.work, [&](const QueuedItem& queued) {
    ValueProduct<T> product(shared, Consumer::of_role(kValueWarps));
    pipeline.for_each_stage(queued.item, [&](int /*token*/) {
      pipeline.wait_for_weights(shared);
      if (product.must_rescale()) product.rescale(row_factors());
      product.load_weights();
      pipeline.release_weights(shared);
      product.load_stage(pipeline.stage().index);
      signal(shared.stage_empty[pipeline.stage().index]);
      product.accumulate();
    });
    // The last turn brings no weights, only the factors that normalize the output.
    pipeline.wait_for_weights(shared);
    const float2 factors = row_factors();
    pipeline.release_weights(shared);
    pipeline.next_turn();
    product.epilogue(call, queued, Consumer::of_role(kValueWarps), factors);
  });
}

}  // namespace lkv::cuda::portable
