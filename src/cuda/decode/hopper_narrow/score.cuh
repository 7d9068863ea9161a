// The score warps: scores[token, row] = tile . query, each warpgroup over one half of the columns.
#pragma once

#include "cuda/decode/exact_score.cuh"
#include "cuda/decode/hopper_narrow/query.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace lkv::cuda::narrow {

// The lift of a token whose latent values are all zero: any other token's weight matters more.
constexpr float kZeroLift = kLeastScaleExponent - 16;

// A thread has two tokens, in neighbouring slots.
__device__ __forceinline__ float2 of_slots(const float* by_slot, int slot) {
  return *reinterpret_cast<const float2*>(by_slot + slot);
}

template <class T>
class Scorer {
 public:
  __device__ Scorer(const Call& call, const RowCopy& copy, typename T::Shared& shared, int warp)
      : call_(call), copy_(copy), shared_(shared), half_(warp / 4), slot_(warp % 4 * 16 + lane_index() / 4 * 2) {
    const int lane = lane_index();
    const int group = token_in_slot(slot_) / kGroupRows * T::kGroupBytes;
    const int row = token_in_slot(slot_) % kGroupRows;
    latent_ = kept(group + row * copy.latent_stride + half_ * T::kHalf * Latent::kBits / 8 + 16 * quad_lane());
    rope_ = kept(group + copy.rope_offset + row * copy.rope_stride + (4 * half_ + quad_lane()) * Rope::kBits);
    // Slots 8 to 15 of a warp swap with their neighbours, against bank conflicts.
    const int place = warp % 4 * 16 + ((lane % 8 * 2 + lane / 8 % 2) ^ (lane / 4 % 2));
    expanded_ = kept(16 * ((2 * half_ * kOctets + lane / 16) * kTileTokens + place));
  }

  __device__ void run() {
    for_each_piece(shared_.plan, [&](const Assignment& assignment) {
      const Piece& piece = assignment.piece;
      stage_query<T>(call_, piece, shared_, half_);
      ptx::barrier_sync(kScoreBarrier + half_, 128);
      if constexpr (T::kQuantized) find_reach();
      const int end = uniform(piece.end_tile);
      for (int tile = uniform(piece.first_tile); tile < end; ++tile) score_tile(piece, tile);
      ptx::barrier_sync(kScoreBarrier + half_, 128);  // the query may now be replaced
    });
  }

 private:
  using Latent = typename T::Latent;
  using Rope = typename T::Rope;
  using Stage = typename T::Stage;
  using Scored = typename T::Scored;
  using Sums = float[T::kSums];
  static constexpr int kOctets = T::kHalf / 32;  // of one token, in one lane
  static constexpr int kLoadOctets = 16 / Latent::kBits;
  static constexpr bool kMxScales = T::Scales::kBlock == kMxBlock;
  static constexpr bool kFloatScales = T::Scales::kBlock == kDsBlock;
  static constexpr int kBatchOctets = T::kBatch / 2;
  static constexpr int kSumOctets = kFloatScales ? 4 : kOctets;  // that share a factor

  __device__ static int quad_lane() { return lane_index() % 4; }
  __device__ static int row_of(int sum) { return sum / 4 * 8 + 2 * quad_lane() + sum % 2; }

  __device__ void score_tile(const Piece& piece, int tile) {
    const Stage& stage = shared_.stages[stage_.index];
    Scored& scored = shared_.scored[handoff_.index];
    wait(shared_.scores_used[handoff_.index], handoff_.lap ^ 1);
    wait(shared_.loaded[stage_.index], stage_.lap);

    Sums scores;
    uint32_t codes_seen[2] = {};
    multiply(stage, scored, scores, codes_seen);
#pragma unroll
    for (int i = 0; i < T::kSums; ++i) {
      if (i % 4 >= 2) continue;
      *reinterpret_cast<float2*>(&scored.scores[half_][row_of(i)][slot_]) = {scores[i], scores[i + 2]};
    }
    if constexpr (T::kQuantized) {
      write_lifts(stage, scored, codes_seen);
      if (beyond_fp16(stage)) rescore(piece, tile, scored);
    }

    arrive(shared_.scores_ready[handoff_.index]);
    if constexpr (T::kExpands) arrive(shared_.drained[stage_.index]);
    stage_.step();
    handoff_.step();
  }

  __device__ void multiply(const Stage& stage, Scored& scored, Sums& scores, uint32_t (&codes_seen)[2]) const {
    const uint32_t latent = ptx::shared_address(stage.rows) + latent_;
    uint32_t words[kOctets / kLoadOctets][2][4];
    const auto fetch = [&](int first_octet) {
#pragma unroll
      for (int octet = first_octet; octet < smaller(first_octet + kBatchOctets, kOctets); ++octet) {
        if (octet % kLoadOctets != 0) continue;
        load_words(words[octet / kLoadOctets][0], latent + octet / kLoadOctets * 64);
        load_words(words[octet / kLoadOctets][1], latent + octet / kLoadOctets * 64 + copy_.latent_stride);
      }
    };
    fetch(0);
    multiply_rope(ptx::shared_address(stage.rows) + rope_, scores);

    Sums sums;
    const ptx::Descriptor query = slab_descriptor(shared_.query[half_ * T::kHalf / 64]);
#pragma unroll
    for (int first = 0; first < kOctets; first += kBatchOctets) {
      const int end = first + kBatchOctets;
      fetch(end);
      uint32_t a[kBatchOctets][2][4];
#pragma unroll
      for (int i = first; i < end; ++i) widen(stage, scored, i, words[i / kLoadOctets], a[i - first], codes_seen);
      ptx::pin(a);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 2 * first; step < 2 * end; ++step) {
        ptx::wgmma<Latent::kOperand>(sums, a[step / 2 - first][step % 2],
                                     query + (step / 4 * T::kSlabBytes + step % 4 * 32), step % (2 * kSumOctets) > 0);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (first == 0) scale_rope(stage, scores);
      if (end % kSumOctets == 0) add_latent(stage, first / kSumOctets, sums, scores);
    }
  }

  // Two steps of the product's first operand, from an octet of each of the thread's tokens.
  __device__ static void interleave(const uint32_t (&pairs)[2][4], uint32_t (&a)[2][4]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) a[i / 4][i % 4] = pairs[i % 2][i / 2];
  }

  __device__ void widen(const Stage& stage, Scored& scored, int octet, const uint32_t (&words)[2][4],
                        uint32_t (&a)[2][4], uint32_t (&codes_seen)[2]) const {
    const int word = octet % kLoadOctets * Latent::kBits / 4;
    uint32_t pairs[2][4];
    if constexpr (T::kExpands) {
      uint32_t bytes[4];
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        const auto* exponents = reinterpret_cast<const uint8_t*>(stage.notes.exponents[half_][slot_ + t]);
        if (octet % 4 == 0) tables_[t] = Latent(exponents[octet + quad_lane()]);
        tables_[t].bytes(words[t][word], bytes[t], bytes[2 + t]);
        Latent::pairs_from_bytes(bytes[t], bytes[2 + t], pairs[t]);
      }
      ptx::stmatrix(ptx::shared_address(scored.bytes[2 * octet]) + expanded_, bytes);
    } else {
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        Latent::pairs_along_row(words[t] + word, pairs[t]);
        if constexpr (T::kQuantized) codes_seen[t] |= words[t][word] | words[t][word + 1];
      }
    }
    interleave(pairs, a);
  }

  __device__ void multiply_rope(uint32_t octet, Sums& sums) const {
    uint32_t words[2][Rope::kBits / 4] = {};
    uint32_t pairs[2][4];
    uint32_t a[2][4];
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      if (32 * half_ < call_.problem.cache.rope_dim) load_words(words[t], octet + t * copy_.rope_stride);
      Rope::pairs_along_row(words[t], pairs[t]);
    }
    interleave(pairs, a);
    ptx::pin(a);
    ptx::wgmma_fence();
    const ptx::Descriptor query = slab_descriptor(shared_.query[T::kLatent / 64]) + 64 * half_;
#pragma unroll
    for (int i = 0; i < 2 * T::kRopeTerms; ++i) {
      ptx::wgmma<Rope::kOperand>(sums, a[i % 2], query + (i / 2 * T::kSlabBytes + i % 2 * 32), i > 0);
    }
    ptx::wgmma_commit();
  }

  // Calls apply(i, factor) with the query's factor of sum i times its token's.
  template <class Apply>
  __device__ void for_each_factor(int part, float2 token_factors, Apply apply) const {
#pragma unroll
    for (int i = 0; i < T::kSums; i += 4) {
      const float2 rows = of_slots(shared_.query_factors[half_][part], row_of(i));
      apply(i, rows.x, token_factors.x);
      apply(i + 1, rows.y, token_factors.x);
      apply(i + 2, rows.x, token_factors.y);
      apply(i + 3, rows.y, token_factors.y);
    }
  }

  __device__ void scale_rope(const Stage& stage, Sums& scores) const {
    float2 factors = {1, 1};
    if constexpr (Rope::kBits == 4) factors = of_slots(stage.notes.rope_factor[half_], slot_);
    const float2 bias = of_slots(stage.notes.bias, slot_);
    ptx::pin(scores);
    for_each_factor(1, factors, [&](int i, float row, float token) {
      scores[i] = scores[i] * token * row + (i % 4 < 2 ? bias.x : bias.y);
    });
  }

  __device__ void add_latent(const Stage& stage, int block, Sums& sums, Sums& scores) const {
    float2 factors = {1, 1};
    if constexpr (kMxScales) factors = of_slots(stage.notes.factor, slot_);
    if constexpr (kFloatScales) factors = of_slots(stage.notes.scale[2 * half_ + block], slot_);
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
    for_each_factor(0, factors, [&](int i, float row, float token) { scores[i] += sums[i] * token * row; });
  }

  // A token's lift is the logarithm of the factor that its operands lack.
  __device__ void write_lifts(const Stage& stage, Scored& scored, const uint32_t (&codes_seen)[2]) const {
    float2 lifts = {0, 0};
    if constexpr (kMxScales || kFloatScales) {
      const float2 factors = of_slots(stage.notes.factor, slot_);
      lifts = {ptx::lg2(factors.x), ptx::lg2(factors.y)};
    }
    if constexpr (!T::kExpands) {
      const uint32_t quad = 15U << lane_index();
      if ((__ballot_sync(kAllLanes, (codes_seen[0] & 0x7f7f7f7fU) != 0) & quad) == 0) lifts.x = kZeroLift;
      if ((__ballot_sync(kAllLanes, (codes_seen[1] & 0x7f7f7f7fU) != 0) & quad) == 0) lifts.y = kZeroLift;
    }
    if (quad_lane() == 0) *reinterpret_cast<float2*>(&scored.lifts[half_][slot_]) = lifts;
  }

  // fp16 operands drop what lies 2^39 below the largest query value. That moves a score by less than 1e-3 as long as
  // the largest query value times the largest cache value stays below 2^20. Reach times a token's factor is the share
  // of that.
  __device__ void find_reach() {
    constexpr float kSafeProduct = 0x1p20F / 0x1p15F;
    float2 largest = {0, 0};
    for_each_factor(0, {}, [&](int, float row, float) { largest.x = fmaxf(largest.x, fabsf(row)); });
    for_each_factor(1, {}, [&](int, float row, float) { largest.y = fmaxf(largest.y, fabsf(row)); });
    reach_.x = largest.x * (Latent::kLargest / kSafeProduct);
    if constexpr (Rope::kBits < 16) reach_.y = largest.y * ((Rope::kBits == 4 ? kE2m1Max : kE4m3Max) / kSafeProduct);
  }

  [[nodiscard]] __device__ bool beyond_fp16(const Stage& stage) const {
    float2 latent = {1, 1};
    float2 rope = {1, 1};
    if constexpr (kMxScales) latent = of_slots(stage.notes.hazard, slot_);
    if constexpr (kFloatScales) latent = of_slots(stage.notes.factor, slot_), latent = {128 * latent.x, 128 * latent.y};
    if constexpr (Rope::kBits == 4) rope = of_slots(stage.notes.rope_factor[half_], slot_);
    return fmaxf(fmaxf(latent.x, latent.y) * reach_.x, fmaxf(rope.x, rope.y) * reach_.y) > 1;
  }

  __device__ void rescore(const Piece& piece, int tile, Scored& scored) const {
    LKV_KEEP_ROLLED
    for (int i = 0; i < T::kSums; ++i) {
      const int slot = slot_ + i / 2 % 2;
      const TokenPlace place = locate(call_, piece.job, tile * kTileTokens + token_in_slot(slot));
      if (!place.live || row_of(i) >= piece.rows) continue;
      const QueryRow row(call_, piece.job, piece.first_row + row_of(i));
      const Problem& problem = call_.problem;
      const int rope_end = smaller(32 * half_ + 32, problem.cache.rope_dim);
      scored.scores[half_][row_of(i)][slot] =
          exact_score<typename T::Cache, false>(problem, row, place, half_ * T::kHalf, (half_ + 1) * T::kHalf) +
          exact_score<typename T::Cache, true>(problem, row, place, 32 * half_, rope_end);
    }
  }

  const Call& call_;
  const RowCopy& copy_;
  typename T::Shared& shared_;
  int half_;
  int slot_;
  uint32_t latent_;  // offsets of the thread's first loads and stores
  uint32_t rope_;
  uint32_t expanded_;
  float2 reach_ = {};
  mutable Latent tables_[2];
  Cursor<T::kStages> stage_;
  Cursor<T::kHandoffs> handoff_;
};

}  // namespace lkv::cuda::narrow
