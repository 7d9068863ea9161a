// The value warps. Each multiplies the weights with 64 columns of a stage, and writes those of the output.
#pragma once

#include "cuda/decode/portable/layout.cuh"
#include "cuda/ptx/matrix.cuh"

namespace lkv::cuda::portable {

constexpr int kValueColumns = kLatent / kValueWarps;

// A warp's eight products, each over eight of its columns. The two ways to load a stage below choose those so that a
// lane ends up with whole packets of the output. A stage is given by its offset from the first.
using Output = Sums[8];

// A quad loads an octet of every token, and each of its values goes to another product.
template <class T>
class OctetCodes {
 public:
  __device__ OctetCodes(typename T::Stage& stage, Worker worker)
      : from_(pinned_address(stage.rows + T::row_offset(2 * worker.quad_lane()) +
                             (kValueColumns * worker.part + 8 * worker.quad()) * Latent::kBits / 8)) {}

  __device__ void load(uint32_t stage) {
#pragma unroll
    for (int i = 0; i < 2 * T::kGroups; ++i) {
      load_words(words_[i / 2][i % 2], from_ + stage + T::row_offset(i / 2 * kGroupTokens + i % 2));
    }
  }

  // For products 4 `half` to 4 `half` + 3.
  __device__ void widen(int group, int half, Pairs& pairs) const {
    Latent::across_tokens(words_[group][0], words_[group][1], half, pairs);
  }

  // Which of the warp's packets is a lane's first or second, and its value `k` in the first or second row.
  __device__ static int packet(Worker worker, int i) { return 2 * worker.quad_lane() + i; }
  __device__ static float value(const Output& out, int which_row, int i, int k) { return out[k][2 * which_row + i]; }

 private:
  using Latent = typename T::Latent;

  uint32_t from_;
  uint32_t words_[T::kGroups][2][Latent::kBits / 4];  // of two neighbouring tokens
};

// ldmatrix gives a lane four e2m1 codes of two tokens, from each of the warp's two blocks.
template <class T>
class BlockCodes {
 public:
  __device__ BlockCodes(typename T::Stage& stage, Worker worker)
      : from_(pinned_address(stage.rows + T::row_offset(worker.lane) + kValueColumns / 2 * worker.part)),
        scales_(pinned_address(&stage.scales.of_block[2 * worker.part].at(2 * worker.quad_lane()))) {}

  __device__ void load(uint32_t stage) {
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      ptx::ldmatrix_transposed(words_[block], from_ + stage + block * kMxBlock / 2);
      load_words(multipliers_[block], scales_ + stage + block * sizeof(Multipliers));
    }
  }

  __device__ void widen(int group, int half, Pairs& pairs) const {
    T::Latent::along_row(&words_[half][group], multipliers_[half][group], pairs);
  }

  __device__ static int packet(Worker worker, int i) { return 4 * i + worker.quad_lane(); }
  __device__ static float value(const Output& out, int which_row, int i, int k) {
    return out[4 * i + k % 4][2 * which_row + k / 4];
  }

 private:
  uint32_t from_;
  uint32_t scales_;
  uint32_t words_[2][T::kGroups];
  uint32_t multipliers_[2][T::kGroups];
};

template <class T>
class ValueProduct {
 public:
  __device__ ValueProduct(typename T::Shared& shared, Worker worker)
      : codes_(shared.stages[0], worker), weights_at_(pinned(ptx::shared_address(shared.weights) + 16 * worker.lane)) {
    if constexpr (T::kResiduals) {
      residuals_at_ = pinned_address(shared.stages[0].rows +
                                     T::residuals_offset(worker.lane / 16, worker.lane / 8 % 2) + worker.lane % 8 * 16);
    }
    if constexpr (T::kFloatScales) {
      scales_at_ = pinned_address(
          &shared.stages[0].scales.terms[kValueColumns * worker.part / kQuarter][0].at(2 * worker.quad_lane()));
    }
  }

  __device__ void take_weights() {
#pragma unroll
    for (int step = 0; step < T::kSteps; ++step) {
      ptx::ldmatrix(weights_[step], weights_at_ + 2 * step * sizeof(T::Shared::weights[0]));
    }
  }

  // Each of the first 16 lanes looks at one row's factor. The others see weights, which are left out.
  [[nodiscard]] __device__ bool must_rescale() const {
    const auto factor = ptx::load_shared<float>(weights_at_ - sizeof(T::Shared::row_factors));
    return __ballot_sync(kAllLanes, factor != 1) % (1U << kRows) != 0;
  }

  __device__ void multiply_rows(float2 factors) {
#pragma unroll
    for (int i = 0; i < 4 * 8; ++i) out_[i / 4][i % 4] *= i % 4 < 2 ? factors.x : factors.y;
  }

  __device__ void take_stage(uint32_t stage) {
    codes_.load(stage);
    if constexpr (T::kResiduals) ptx::ldmatrix(residuals_, residuals_at_ + stage);
    if constexpr (T::kFloatScales) {
#pragma unroll
      for (int term = 0; term < 2; ++term) load_words(scales_[term], scales_at_ + stage + term * sizeof(Multipliers));
    }
  }

  __device__ void add() {
#pragma unroll
    for (int step = 0; step < T::kSteps; ++step) {
      uint32_t second_term[4];
      if constexpr (T::kFloatScales) scale_weights(step, second_term);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Pairs pairs[2];
        codes_.widen(2 * step, half, pairs[0]);
        codes_.widen(2 * step + 1, half, pairs[1]);
        multiply(weights_[step], pairs, half);
        if constexpr (T::kFloatScales) multiply(second_term, pairs, half);
      }
    }
    if constexpr (T::kResiduals) add_residuals();
  }

  __device__ void write(const Call& call, const QueuedItem& queued, Worker worker, float2 factors) const {
    const Problem& problem = call.problem;
    const WorkItem& item = queued.item;
    const PartialLayout layout{
        kRows, uniform(partial_layout(problem).row_packets)};  // or it is held from work item to work item
    const int first = kValueColumns / kPacketColumns * worker.part;
    if (first >= layout.row_packets) return;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const int row = worker.row(which);
      if (row >= item.rows) return;
      const float factor = which == 0 ? factors.x : factors.y;
      Columns packets[2];
#pragma unroll
      for (int i = 0; i < 2 * kPacketColumns; ++i) packets[i % 2][i / 2] = Codes::value(out_, which, i % 2, i / 2);
      if (item.whole()) {
        uint8_t* out = QueryRow(call, item.job, item.first_row + row).in(problem.out);
#pragma unroll
        for (int i = 0; i < 2; ++i)
          gpu::write_output<Warp>(problem.out_type, out, first + Codes::packet(worker, i), packets[i], factor);
      } else {
        uint8_t* slot = call.partials + queued.slot * layout.bytes();
#pragma unroll
        for (int i = 0; i < 2; ++i)
          gpu::write_partial<Warp>(slot, layout, row * layout.row_packets + first + Codes::packet(worker, i),
                                   packets[i], factor);
      }
    }
  }

 private:
  using Codes = std::conditional_t<T::kMxScales, BlockCodes<T>, OctetCodes<T>>;

  __device__ void add_residuals() {
    if (!__any_sync(kAllLanes, (residuals_[0] | residuals_[1] | residuals_[2] | residuals_[3]) != 0)) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Pairs pairs[2];
      codes_.widen(0, half, pairs[0]);
      codes_.widen(1, half, pairs[1]);
#pragma unroll
      for (int i = 0; i < 4; ++i) add_residual_product(out_[4 * half + i], residuals_, {pairs[0][i], pairs[1][i]});
    }
  }

  // fp8_ds_mla's scales go into the weights. They need not be powers of two, so such a weight takes two terms.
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
  uint32_t scales_[2][T::kGroups];  // by term
  uint32_t weights_at_;
  uint32_t scales_at_ = 0;
  uint32_t residuals_at_ = 0;
};

template <class T>
__device__ __forceinline__ void run_value_warp(const Call& call, typename T::Shared& shared) {
  const auto row_factors = [&] {
    const int first_lane = 4 * Worker::among(kValueWarps).quad();
    return float2{shared.row_factors[0][first_lane], shared.row_factors[1][first_lane]};
  };
  Turns<T> turns;
  for_each_work_item(shared.work, [&](const QueuedItem& queued) {
    ValueProduct<T> product(shared, Worker::among(kValueWarps));
    turns.run_through(queued.item, [&](int /*token*/) {
      turns.wait_until_weighed(shared);
      if (product.must_rescale()) product.multiply_rows(row_factors());
      product.take_weights();
      turns.signal_taken(shared);
      product.take_stage(turns.stage_offset());
      signal(shared.drained[turns.stage().index]);
      product.add();
    });
    turns.wait_until_weighed(shared);
    const float2 factors = row_factors();
    turns.signal_taken(shared);
    turns.pass();
    product.write(call, queued, Worker::among(kValueWarps), factors);
  });
}

}  // namespace lkv::cuda::portable
