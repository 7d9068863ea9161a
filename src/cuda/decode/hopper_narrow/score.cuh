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
    const int row = T::token_in_slot(slot_);
    latent_ = kept(row * copy.latent_stride + half_ * T::kHalf * Latent::kBits / 8 + 16 * quad_lane());
    rope_ = kept(copy.rope_offset + row * copy.rope_stride + (4 * half_ + quad_lane()) * Rope::kBits);
    // Slots 8 to 15 of a warp swap with their neighbours, against bank conflicts.
    const int place = warp % 4 * 16 + ((lane % 8 * 2 + lane / 8 % 2) ^ (lane / 4 % 2));
    query_ = slab_descriptor(shared.query[half_ * T::kHalf / 64]);
    rope_query_ = slab_descriptor(shared.query[T::kLatent / 64]) + 64 * half_;
    exponents_ = kept(8 * (half_ * kTileTokens + slot_) + quad_lane());
    expanded_ = kept(16 * ((2 * half_ * kOctets + lane / 16) * kTileTokens + place));
  }

  __device__ void run() {
    for_each_piece(shared_.plan, [&](const Assignment& assignment) {
      const Piece& piece = assignment.piece;
      if (uniform(assignment.new_rows) != 0) {
        ptx::barrier_sync(kScoreBarrier + half_, 128);  // all are done with the last query
        stage_query<T>(call_, piece, shared_, half_);
        ptx::barrier_sync(kScoreBarrier + half_, 128);
      }
      if constexpr (T::kQuantized) find_reach();
      const int end = uniform(piece.end_tile);
      for (int tile = uniform(piece.first_tile); tile < end; ++tile) score_tile(piece, tile);
    });
  }

 private:
  using Latent = typename T::Latent;
  using Rope = typename T::Rope;
  using Stage = typename T::Stage;
  using Scored = typename T::Scored;
  using RopeWords = uint32_t[2][Rope::kBits / 4];
  using Sums = float[T::kSums];
  static constexpr int kOctets = T::kHalf / 32;  // of one token, in one lane
  static constexpr int kLoadOctets = 16 / Latent::kBits;
  static constexpr bool kMxScales = T::Scales::kBlock == kMxBlock;
  static constexpr bool kFloatScales = T::Scales::kBlock == kDsBlock;
  static constexpr bool kStaggers = T::kStaggers && T::kRows == 16;  // it takes registers
  static constexpr int kBatchOctets = kFloatScales ? 1 : T::kBatch / 2;
  static constexpr int kSumOctets = kFloatScales ? 4 : kOctets;  // that share a factor

  __device__ static int quad_lane() { return lane_index() % 4; }
  __device__ static bool swaps() { return kStaggers && lane_index() / 4 % 2 != 0; }
  __device__ static int row_of(int sum) { return sum / 4 * 8 + 2 * quad_lane() + sum % 2; }

  __device__ void score_tile(const Piece& piece, int tile) {
    const Stage& stage = shared_.stages[stage_.index];
    Scored& scored = shared_.scored[handoff_.index];
    wait(shared_.loaded[stage_.index], stage_.lap);

    Sums scores;
    float2 lifts = {};
    const bool inexact = multiply(stage, scored, scores, lifts);
    if constexpr (!T::kExpands) wait_for_handoff();
#pragma unroll
    for (int i = 0; i < T::kSums; ++i) {
      if (i % 4 >= 2) continue;
      *reinterpret_cast<float2*>(&scored.scores[half_][row_of(i)][slot_]) = {scores[i], scores[i + 2]};
    }
    if (Latent::kBits == 8 && quad_lane() == 0) *reinterpret_cast<float2*>(&scored.lifts[half_][slot_]) = lifts;
    if constexpr (T::kQuantized) {
      if (inexact) rescore(piece, tile, scored);
    }

    arrive(shared_.scores_ready[handoff_.index]);
    stage_.step();
    handoff_.step();
    earlier_.step();
  }

  // The value warps free a tile's stage and its handoff together. With as many of one as of the other, a tile that has
  // been loaded has its handoff.
  __device__ void wait_for_handoff() const {
    if (T::kStages > T::kHandoffs && earlier_.index >= 0) wait(shared_.drained[earlier_.index], earlier_.lap);
  }

  // Returns whether the thread's scores are beyond fp16 operands.
  __device__ bool multiply(const Stage& stage, Scored& scored, Sums& scores, float2& lifts) const {
    const uint32_t latent = ptx::shared_address(stage.rows) + latent_;
    uint32_t words[kOctets / kLoadOctets][2][4];
    Latent tables[ceil_div(kOctets, 4)][2];
    const auto fetch = [&](int first_octet) {
#pragma unroll
      for (int i = 2 * first_octet; i < 2 * smaller(first_octet + kBatchOctets, kOctets); ++i) {
        const int octet = i / 2;
        const int t = i % 2;
        if (octet % kLoadOctets != 0) continue;
        const int vector = octet / kLoadOctets;
        const int stagger = swaps() ? 64 - vector % 2 * 128 : 0;
        load_words(words[vector][t], latent + vector * 64 + stagger + t * 8 * copy_.latent_stride);
        if constexpr (T::kExpands) {
          const uint32_t exponents = ptx::shared_address(stage.notes.exponents) + exponents_;
          tables[octet / 4][t] = Latent(ptx::load_shared<uint8_t>(exponents + 8 * t + octet));
        }
      }
    };
    fetch(0);
    const bool inexact = T::kQuantized && beyond_fp16(stage);
    if constexpr (Latent::kBits == 8) lifts = find_lifts(stage);
    if constexpr (T::kExpands) wait_for_handoff();

    Sums sums;
    RopeWords rope = {};
#pragma unroll
    for (int first = 0; first < kOctets; first += kBatchOctets) {
      const int end = first + kBatchOctets;
      if (!kStaggers) fetch(end);
      if (end == kOctets) fetch_rope(ptx::shared_address(stage.rows) + rope_, rope);
      uint32_t a[kBatchOctets][2][4];
#pragma unroll
      for (int i = first; i < end; ++i) {
        uint32_t mine[2][4];
#pragma unroll
        for (int w = 0; w < 8; ++w) {
          mine[w / 4][w % 4] =
              swaps() ? words[(i / kLoadOctets) ^ int{kStaggers}][w / 4][w % 4] : words[i / kLoadOctets][w / 4][w % 4];
        }
        widen(scored, i, mine, tables[i / 4], a[i - first]);
      }
      ptx::pin(a);
      if (kStaggers) fetch(end);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 2 * first; step < 2 * end; ++step) {
        ptx::wgmma<Latent::kOperand>(sums, a[step / 2 - first][step % 2],
                                     query_ + (step / 4 * T::kSlabBytes + step % 4 * 32), step % (2 * kSumOctets) > 0);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (end < kOctets && end % kSumOctets == 0) add<0, true>(stage, latent_factors(stage, 0), 0, sums, scores);
    }

    if constexpr (T::kOneSum) {
      multiply_rope(rope, sums, true);
      add<0, true>(stage, {1, 1}, 0, sums, scores);
    } else {
      Sums rope_sums;
      multiply_rope(rope, rope_sums, false);
      add<1, kSumOctets == kOctets>(stage, latent_factors(stage, 1), 0, sums, scores);
      add<0, false>(stage, rope_factors(stage), 1, rope_sums, scores);
    }
    return inexact;
  }

  // Two steps of the product's first operand, from an octet of each of the thread's tokens.
  __device__ static void interleave(const uint32_t (&pairs)[2][4], uint32_t (&a)[2][4]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) a[i / 4][i % 4] = pairs[i % 2][i / 2];
  }

  __device__ void widen(Scored& scored, int octet, const uint32_t (&words)[2][4], const Latent (&tables)[2],
                        uint32_t (&a)[2][4]) const {
    const int word = octet % kLoadOctets * Latent::kBits / 4;
    uint32_t pairs[2][4];
    if constexpr (T::kExpands) {
      uint32_t bytes[4];
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        tables[t].bytes(words[t][word], bytes[t], bytes[2 + t]);
        Latent::pairs_from_bytes(bytes[t], bytes[2 + t], pairs[t]);
      }
      ptx::stmatrix(ptx::shared_address(scored.bytes[2 * octet]) + expanded_, bytes);
    } else {
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        Latent::pairs_along_row(words[t] + word, pairs[t]);
      }
    }
    interleave(pairs, a);
  }

  __device__ void fetch_rope(uint32_t octet, RopeWords& words) const {
    if (32 * half_ >= call_.problem.cache.rope_dim) return;
    load_words(words[0], octet);
    load_words(words[1], octet + 8 * copy_.rope_stride);
  }

  __device__ void multiply_rope(const RopeWords& words, Sums& sums, bool continues) const {
    uint32_t pairs[2][4];
    uint32_t a[2][4];
    Rope::pairs_along_row(words[0], pairs[0]);
    Rope::pairs_along_row(words[1], pairs[1]);
    interleave(pairs, a);
    ptx::pin(a);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2 * T::kRopeTerms; ++i) {
      ptx::wgmma<Rope::kOperand>(sums, a[i % 2], rope_query_ + (i / 2 * T::kSlabBytes + i % 2 * 32),
                                 continues || i > 0);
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

  [[nodiscard]] __device__ float2 latent_factors(const Stage& stage, int block) const {
    if constexpr (kMxScales) return of_slots(stage.notes.factor, slot_);
    if constexpr (kFloatScales) return of_slots(stage.notes.scale[2 * half_ + block], slot_);
    return {1, 1};
  }

  [[nodiscard]] __device__ float2 rope_factors(const Stage& stage) const {
    if constexpr (Rope::kBits == 4) return of_slots(stage.notes.rope_factor[half_], slot_);
    return {1, 1};
  }

  // Waits for all but the last `Pending` groups of products, and adds their sums to the scores, which start as the
  // bias.
  template <int Pending, bool First>
  __device__ void add(const Stage& stage, float2 token_factors, int part, Sums& sums, Sums& scores) const {
    const float2 bias = of_slots(stage.notes.bias, slot_);
    Sums factors;
    for_each_factor(part, token_factors, [&](int i, float row, float token) { factors[i] = token * row; });
    ptx::wgmma_wait<Pending>();
    ptx::pin(sums);
#pragma unroll
    for (int i = 0; i < T::kSums; ++i)
      scores[i] = sums[i] * factors[i] + (First ? (i % 4 < 2 ? bias.x : bias.y) : scores[i]);
  }

  // Nearly always, a lane's first codes show that its tokens are not all zero.
  [[nodiscard]] __device__ float2 find_lifts(const Stage& stage) const {
    const uint32_t latent = ptx::shared_address(stage.rows) + latent_;
    const auto all_zero = [&](int t) {
      uint32_t codes = 0;
      LKV_KEEP_ROLLED
      for (int i = 0; i < kOctets / kLoadOctets; ++i) {
        const auto vector = ptx::load_shared<uint4>(latent + 64 * i + t * 8 * copy_.latent_stride);
        codes |= vector.x | vector.y | vector.z | vector.w;
      }
      return (__ballot_sync(kAllLanes, (codes & 0x7f7f7f7fU) != 0) >> (lane_index() & ~3) & 15) == 0;
    };
    float2 lifts = {0, 0};
    if constexpr (kFloatScales) {
      const float2 factors = of_slots(stage.notes.factor, slot_);
      lifts = {ptx::lg2(factors.x), ptx::lg2(factors.y)};
    }
    const auto first_codes = [&](int t) {
      return ptx::load_shared<uint32_t>(latent + t * 8 * copy_.latent_stride) & 0x7f7f7f7fU;
    };
    if (__any_sync(kAllLanes, smaller(first_codes(0), first_codes(1)) == 0)) {
      if (all_zero(0)) lifts.x = kZeroLift;
      if (all_zero(1)) lifts.y = kZeroLift;
    }
    return lifts;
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
    if constexpr (Rope::kBits == 4) reach_.y = largest.y * (kE2m1Max / kSafeProduct);
  }

  [[nodiscard]] __device__ bool beyond_fp16(const Stage& stage) const {
    float2 latent = {1, 1};
    const float2 rope = rope_factors(stage);
    if constexpr (kMxScales) latent = of_slots(stage.notes.hazard, slot_);
    if constexpr (kFloatScales) latent = of_slots(stage.notes.factor, slot_), latent = {128 * latent.x, 128 * latent.y};
    return fmaxf(fmaxf(latent.x, latent.y) * reach_.x, fmaxf(rope.x, rope.y) * reach_.y) > 1;
  }

  __device__ void rescore(const Piece& piece, int tile, Scored& scored) const {
    LKV_KEEP_ROLLED
    for (int i = 0; i < T::kSums; ++i) {
      const int slot = slot_ + i / 2 % 2;
      const TokenPlace place = locate(call_, piece.job, tile * kTileTokens + T::token_in_slot(slot));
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
  uint32_t exponents_;
  ptx::Descriptor query_;
  ptx::Descriptor rope_query_;
  Cursor<T::kStages> stage_;
  Cursor<T::kHandoffs> handoff_;
  Cursor<T::kStages> earlier_{-T::kHandoffs};  // the stage of the tile that last had this handoff
};

}  // namespace lkv::cuda::narrow
