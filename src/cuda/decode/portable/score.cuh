// The score warps, the first consumers of a stage. Each multiplies the query with its quarter of the stage's columns
// (Q K^T), and then runs the softmax on four rows of the four quarters' sum.
#pragma once

#include "cuda/decode/portable/consumer_pipeline.cuh"
#include "cuda/decode/portable/query.cuh"
#include "cuda/decode/portable/softmax.cuh"

namespace lkv::cuda::portable {

// One warp's quarter of Q K^T.
template <class T, class Query>
class ScoreProduct {
 public:
  __device__ ScoreProduct(SharedStorage<T>& shared, const Query& query, int score_group, Consumer consumer)
      : query_(query), rope_group_(rope_group(consumer)) {
    const Stage<T>& stage = shared.stages[0];
    const int token = consumer.quad();
    const int rope_token = token + kGroupTokens * rope_group_;
    latent_ = LatentCodes(latent_tile<CodeLayout<T, Latent>>(stage), token, score_column<Latent>(consumer, 0));
    rope_ = RopeCodes(rope_tile<CodeLayout<T, Rope>>(stage), rope_token, rope_column(consumer));
    if constexpr (T::kBlockScales) {
      const SharedTile<ScaleLayout<T>> scales(stage.scales.of_block);
      // An e8m0 scale multiplies the codes that the lane loads, and a float32 scale the scores that it accumulates.
      if constexpr (T::kMxScales) scales_ = Scales(scales, 4 * consumer.part + consumer.quad_lane(), token);
      if constexpr (T::kFloatScales) scales_ = Scales(scales, consumer.part, 2 * consumer.quad_lane());
      if constexpr (T::kScalesRope) {
        rope_scales_ = Scales(scales, (kLatent + rope_column(consumer)) / kMxBlock, rope_token);
      }
    }
    scores_ = Scores(shared.scores[score_group]).from(consumer.part, 0, consumer.lane, 0).pinned();
  }

  // Writes this quarter's partial scores to shared memory. It calls acquire() just before the first write.
  template <class Acquire>
  __device__ void operator()(int stage, Acquire acquire) const {
    // The rope product can share the latent one's descaling only if both parts have the same codec.
    constexpr bool kSameCodec = Rope::kCodec == Latent::kCodec;
#pragma unroll
    for (int first = 0; first < T::kTokenGroups; first += kGroups) {
      const StageSlice<T> slice(stage, first * kGroupTokens);
      Partial partial{};
      if constexpr (kSameCodec) add_rope(slice, partial);
      add_latent(slice, partial);
      if constexpr (Latent::kCodec == Codec::kE4m3) descale(slice, partial);
      if constexpr (!kSameCodec) add_rope(slice, partial);
      if (first == 0) acquire();
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const Accumulator& sums = partial.sums[group];
        scores_.store(float4{sums[0], sums[1], sums[2], sums[3]}, 0, first + group, 0, 0);
      }
    }
  }

 private:
  using Latent = typename Query::Latent;
  using Rope = typename Query::Rope;
  using LatentCodes = StagedTile<T, CodeLayout<T, Latent>>;
  using RopeCodes = StagedTile<T, CodeLayout<T, Rope>>;
  using Scales = StagedTile<T, ScaleLayout<T>>;
  using Scores = SharedTile<ScoreLayout<T>>;

  static constexpr int kLoadOctets = 16 / Latent::kBits;    // in a lane's 16-byte load
  static constexpr int kLoadColumns = 4 * 8 * kLoadOctets;  // in a quad's four

  // How many token groups are multiplied at once. Only the cheapest dequantization leaves registers for a whole stage.
  static constexpr int kGroups = std::is_same_v<Latent, E4m3AsF16> && !T::kFloatScales ? T::kTokenGroups : 2;

  struct Partial {
    Accumulator sums[kGroups];
    uint32_t nan_marks;
  };

  template <class Codes>
  __device__ static uint32_t load_multiplier(SharedTile<ScaleLayout<T>> scales, int token) {
    if constexpr (Codes::kCodec == Codec::kE2m1) {
      // Copying it to both halves is free: ptxas folds that into the multiplication.
      return ptx::prmt(scales.template load<uint16_t>(0, token), 0, 0x1010);
    } else {
      return 0;
    }
  }

  template <class Codes>
  __device__ static void dequantize(const uint32_t* octet, uint32_t multiplier, Pairs& pairs, Partial& partial) {
    Codes::along_row(octet, multiplier, pairs);
    if constexpr (std::is_same_v<Codes, Dequantizer<E4m3Codes>>) {
      partial.nan_marks |= Codes::nan_marks(octet[0]) | Codes::nan_marks(octet[1]);
    }
  }

  __device__ void add_latent(StageSlice<T> slice, Partial& partial) const {
#pragma unroll
    for (int load = 0; load < kLaneOctets / kLoadOctets; ++load) {
      uint32_t words[kGroups][4];
      uint32_t multipliers[kGroups];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const int token = group * kGroupTokens;
        load_words(words[group], latent_[slice].at(token, load * kLoadColumns));
        multipliers[group] = load_multiplier<Latent>(scales_[slice], token);
      }
#pragma unroll
      for (int octet = 0; octet < kLoadOctets; ++octet) {
        Pairs pairs[kGroups];
#pragma unroll
        for (int i = 0; i < kGroups; ++i) {
          dequantize<Latent>(words[i] + octet * Latent::kBits / 4, multipliers[i], pairs[i], partial);
        }
        query_.multiply_latent(load * kLoadOctets + octet, pairs, partial.sums);
      }
    }
  }

  __device__ void add_rope(StageSlice<T> slice, Partial& partial) const {
    Accumulator sums[kGroups / 2] = {};
#pragma unroll
    for (int step = 0; step < kGroups / 2; ++step) {
      uint32_t words[Rope::kBits / 4];
      const int token = step * kStepTokens;
      load_words(words, rope_[slice].at(token, 0));
      Pairs pairs;
      dequantize<Rope>(words, load_multiplier<Rope>(rope_scales_[slice], token), pairs, partial);
      query_.multiply_rope(pairs, sums[step]);
    }
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) {
      if (i / 4 % 2 == rope_group_) partial.sums[i / 4][i % 4] += sums[i / 8][i % 4];
    }
  }

  // Brings products with e4m3 codes to their true size, and applies any block scales. A NaN code makes them NaN.
  __device__ void descale(StageSlice<T> slice, Partial& partial) const {
    float factor = query_.descale();
    if constexpr (std::is_same_v<Latent, Dequantizer<E4m3Codes>>) {
      if (__any_sync(kAllLanes, (partial.nan_marks & Latent::kNanMarks) != 0)) factor = NAN;
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      float2 pair = {1, 1};
      if constexpr (T::kFloatScales) pair = scales_[slice].template load<float2>(0, group * kGroupTokens);
#pragma unroll
      for (int i = 0; i < 4; ++i) partial.sums[group][i] *= (i % 2 == 0 ? pair.x : pair.y) * factor;
    }
  }

  const Query& query_;
  int rope_group_;

  // Each view starts at the lane's own first token and column.
  LatentCodes latent_;
  RopeCodes rope_;
  Scales scales_;
  Scales rope_scales_;
  Scores scores_;
};

template <class T>
__device__ __forceinline__ void run_score_warp(const Call& call, SharedStorage<T>& shared, int warp) {
  const Problem& problem = call.problem;
  const uint32_t score_group = T::kScoreGroups > 1 ? warp / kScoreGroupWarps : 0;
  if (T::kScoreGroups > 1 && score_group == 0) shared_state(shared) = empty_state();
  ConsumerPipeline<T> pipeline;
  for_each_work_item(shared.work, [&](const QueuedItem& queued) {
    const auto stored = StoredQuery::load<typename T::Latent>(call, queued.item, Consumer::of_role(kScoreGroupWarps));
    SoftmaxState state = empty_state();
    with_query<T>(stored, shared, score_group, [&]<class Query>(const Query& query) {
      const Consumer consumer = Consumer::of_role(kScoreGroupWarps);
      const float factor = problem.sm_scale * kLog2E * problem.q_scale.get() * problem.cache.tensor_scale.get();
      const ScoreProduct<T, Query> multiply(shared, query, score_group, consumer);
      Softmax<T> softmax(call, shared, queued.item, score_group, consumer, factor, state);
      pipeline.for_each_stage(queued.item, score_group, [&](int token) {
        wait(shared.stage_full[pipeline.stage().index], pipeline.stage().phase);
        multiply(pipeline.stage().index, [&] { pipeline.acquire_scores(shared); });
        // This equals `score_group`, but holding that in a register through the loop would spill on sm_80.
        ptx::barrier_sync(kScoresBarrier + pipeline.score_group(), kScoreGroupThreads);
        const auto scores = softmax.read_scores(pipeline.stage().index, token);
        // As late as possible, so that everything above overlaps with the previous turn.
        pipeline.acquire_weights(shared);
        softmax.update(scores, pipeline.stage().index);
        pipeline.commit_weights(shared);
      });
    });
    if (pipeline.score_group() == score_group) {
      pipeline.acquire_weights(shared);
      softmax_epilogue<T>(call, shared, queued, Consumer::of_role(kScoreGroupWarps), state);
      pipeline.commit_weights(shared);
    }
    pipeline.next_turn();
  });
}

}  // namespace lkv::cuda::portable
