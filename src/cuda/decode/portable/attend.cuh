// The workers' main loop. A warp widens its quarter of 16 tokens once, and uses it for both products.
#pragma once

#include "cuda/decode/portable/finish.cuh"
#include "cuda/decode/portable/query.cuh"

namespace lkv::cuda::portable {

template <class T>
class Attention {
 public:
  __device__ Attention(const Call& call, typename T::Shared& shared, int warp)
      : call_(call), shared_(shared), warp_(warp), worker_(warp) {}

  __device__ void run() {
    for_each_piece(shared_.plan, [&](const Assignment& assignment) {
      worker_ = Worker(warp_);
      Softmax<T> softmax(call_, shared_, assignment.piece, worker_);
      Query<T> query(shared_, worker_);
      query.stage(call_, assignment.piece);
      find_addresses();
      nan_marks_ = 0;
      Output out = {};
      const Stretch stretch(assignment.piece);
      LKV_KEEP_ROLLED
      for (int left = stretch.end - stretch.begin; left > 0; left -= kStageTokens) attend(query, softmax, out);
      finish<T>(call_, shared_, Worker(warp_), assignment, softmax, (nan_marks_ & kNanMarks) != 0, out);
    });
  }

 private:
  using Latent = typename T::Latent;
  using Rope = typename T::Rope;
  using Stage = typename T::Stage;
  using Pairs = uint32_t[4];
  using Operands = Pairs[2][kOctets];  // of the first and the second token

  __device__ void attend(const Query<T>& query, Softmax<T>& softmax, Output& out) {
    const uint32_t stage = stage_.index;
    Pairs rope;
    Operands latent;
    ptx::mbarrier_wait(ptx::shared_address(&shared_.stages[0].loaded) + stage, stage_.lap);
    widen_rope(stage, rope);
    widen_latent(stage, latent);
    const float2 bias = softmax.next_bias(stage);
    score(stage, query, latent, rope);
    if constexpr (!T::kFloatScales) release();
    ptx::barrier_sync(kCrewBarrier + worker_.crew, kCrewThreads);

    const bool shrinks = softmax.weigh(stage, bias);
    if constexpr (T::kFloatScales) release();
    transpose(latent);
    if (ptx::barrier_any(kCrewBarrier + worker_.crew, kCrewThreads, shrinks)) rescale(out);
    add_values(latent, out);
    stage_.step(sizeof(Stage));
  }

  __device__ void release() const {
    ptx::barrier_arrive(kDrainedBarrier + static_cast<uint32_t>(stage_.index) / uint32_t{sizeof(Stage)},
                        kDrainedThreads);
  }

  // Those of the lane's first token, in the first stage.
  __device__ void find_addresses() {
    const Stage& stage = shared_.stages[0];
    const auto& exchange = shared_.exchanges.of[worker_.crew];
    const int quarter = worker_.quarter;
    const int token = worker_.first_token(0) + worker_.quad();
    const int c = worker_.quad_lane();
    latent_ = kept_address(&stage.rows[token][worker_.column<Latent>(0) * Latent::kBits / 8]);
    rope_ = kept_address(&stage.rows[token][T::kLatentBytes + (worker_.rope_column() / 8 + c) * Rope::kBits]);
    if constexpr (T::kMxScales) scale_ = kept(ptx::shared_address(&stage.scales[quarter][token]) + c);
    if constexpr (T::kFloatScales) scale_ = kept_address(&stage.scales[quarter][worker_.first_token(0) + 2 * c]);
    if constexpr (Rope::kBits == 4)
      rope_scale_ = kept(ptx::shared_address(&stage.scales[kCrewWarps][token]) + quarter / 2);
    scores_ = kept_address(&exchange.scores[quarter][quarter % 2][worker_.lane]);
    weights_ =
        kept(ptx::shared_address(exchange.weights[quarter % T::kWeightSets]) + 16 * (worker_.lane ^ quarter % 2 * 16));
  }

  // From the lane's first token to this one, where tokens lie `stride` bytes apart.
  [[nodiscard]] __device__ int to_token(int which, int stride) const {
    return which == 0 ? 0 : worker_.quarter % 2 == 0 ? 8 * stride : -8 * stride;
  }

  template <class Codes>
  __device__ void widen(const uint32_t* octet, uint32_t scale, Pairs& pairs) {
    Codes::pairs(octet, scale, pairs);
    if constexpr (Codes::kBits == 8) nan_marks_ |= Codes::nan_marks(octet[0]) | Codes::nan_marks(octet[1]);
  }

  __device__ void widen_rope(uint32_t stage, Pairs& pairs) {
    uint32_t words[Rope::kBits / 4];
    load_words(words, rope_ + stage);
    widen<Rope>(words, Rope::kBits == 4 ? ptx::load_shared<uint8_t>(rope_scale_ + stage) : 0, pairs);
  }

  __device__ void widen_latent(uint32_t stage, Operands& operands) {
    constexpr int kLoadOctets = 16 / Latent::kBits;
#pragma unroll
    for (int first = 0; first < kOctets; first += kLoadOctets) {
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        uint32_t words[4];
        load_words(words, latent_ + (stage + to_token(which, T::kRowBytes)) + first / kLoadOctets * 64);
        const uint32_t scale = T::kMxScales ? ptx::load_shared<uint8_t>(scale_ + (stage + to_token(which, 4))) : 0;
#pragma unroll
        for (int i = 0; i < kLoadOctets; ++i) {
          widen<Latent>(words + i * Latent::kBits / 4, scale, operands[which][first + i]);
        }
      }
    }
  }

  __device__ static void multiply(const QueryOperands& query, const Pairs& pairs, Sums& sums) {
    ptx::mma<T::kOperand>(sums, query.steps[0], {pairs[0], pairs[1]});
    ptx::mma<T::kOperand>(sums, query.steps[1], {pairs[2], pairs[3]});
  }

  __device__ static void multiply_term(const Query<T>& query, int term, const Operands& latent, const Pairs& rope,
                                       Sums (&sums)[2], Sums& rope_sums) {
    multiply(query.rope(term), rope, rope_sums);
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const QueryOperands operands = query.latent(term, octet);
      multiply(operands, latent[0][octet], sums[0]);
      multiply(operands, latent[1][octet], sums[1]);
    }
  }

  // This quarter's part of the crew's scores.
  __device__ void score(uint32_t stage, const Query<T>& query, const Operands& latent, const Pairs& rope) const {
    Sums sums[2] = {};
    Sums unscaled = {};
    Sums& rope_sums = *(T::kFloatScales ? &unscaled : &sums[0]);
    multiply_term(query, 0, latent, rope, sums, rope_sums);
    if (Query<T>::has_second_term(call_.problem)) multiply_term(query, 1, latent, rope, sums, rope_sums);
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      Sums& mine = sums[which];
      if constexpr (T::kFloatScales) apply_scales(stage, which, rope_sums, mine);
      ptx::store_shared(scores_ + to_token(which, 4 * kRows), float4{mine[0], mine[1], mine[2], mine[3]});
    }
  }

  // A quarter is one of fp8_ds_mla's blocks.
  __device__ void apply_scales(uint32_t stage, int which, const Sums& rope_sums, Sums& sums) const {
    const auto scales = ptx::load_shared<float2>(scale_ + (stage + to_token(which, 4)));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[i] = sums[i] * ((i % 2 == 0 ? scales.x : scales.y) * T::kRestore) + (which == 0 ? rope_sums[i] : 0);
    }
  }

  // From pairs of columns to pairs of tokens. The product then returns to each lane the columns that it loaded.
  __device__ static void transpose(Operands& operands) {
#pragma unroll
    for (int i = 0; i < 8 * kOctets; ++i) {
      uint32_t& pair = operands[i % 2][i / 8][i / 2 % 4];
      pair = ptx::movmatrix(pair);
    }
  }

  __device__ void rescale(Output& out) const {
    const auto& rows = shared_.exchanges.of[worker_.crew].shrinks[0];
    const float2 shrinks = {rows[0][lane_index()], rows[1][lane_index()]};
#pragma unroll
    for (int i = 0; i < 16 * kOctets; ++i) out[i / 16][i / 4 % 4][i % 4] *= i % 4 < 2 ? shrinks.x : shrinks.y;
  }

  __device__ void add_values(const Operands& operands, Output& out) const {
#pragma unroll
    for (int term = 0; term < T::kWeightTerms; ++term) {
      Pairs weights;
      ptx::ldmatrix(weights, weights_ + term * sizeof(Weights));
#pragma unroll
      for (int i = 0; i < 4 * kOctets; ++i) {
        ptx::mma<T::kOperand>(out[i / 4][i % 4], weights, {operands[0][i / 4][i % 4], operands[1][i / 4][i % 4]});
      }
    }
  }

  const Call& call_;
  typename T::Shared& shared_;
  int warp_;
  Worker worker_;
  Cursor<T::kStages * sizeof(Stage)> stage_;  // counts bytes
  uint32_t nan_marks_ = 0;
  uint32_t latent_ = 0;  // addresses
  uint32_t rope_ = 0;
  uint32_t scale_ = 0;
  uint32_t rope_scale_ = 0;
  uint32_t scores_ = 0;
  uint32_t weights_ = 0;
};

}  // namespace lkv::cuda::portable
