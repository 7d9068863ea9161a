// The score warps. Each multiplies its quarter of a stage with the query, and then weighs four rows of the sum.
#pragma once

#include "cuda/decode/portable/query.cuh"
#include "cuda/decode/portable/softmax.cuh"

namespace lkv::cuda::portable {

// A stage, or some of its rows and their scales, are given by their offset from the first.
template <class T, class Query>
class ScoreProduct {
 public:
  __device__ ScoreProduct(typename T::Shared& shared, const Query& query, int score_group, Worker worker)
      : query_(query), rope_group_(rope_group(worker)) {
    typename T::Stage& stage = shared.stages[0];
    const int token = worker.quad();
    const int rope_token = token + kGroupTokens * rope_group_;
    const int c = worker.quad_lane();
    latent_ = pinned_address(stage.rows + T::row_offset(token) + score_column<Latent>(worker, 0) * Latent::kBits / 8);
    rope_ = pinned_address(stage.rows + T::row_offset(rope_token) + T::kLatentBytes +
                           rope_column(worker) * Rope::kBits / 8);
    if constexpr (T::kMxScales) scale_ = pinned_address(&stage.scales.of_block[4 * worker.part + c].at(token));
    if constexpr (T::kFloatScales) scale_ = pinned_address(&stage.scales.of_block[worker.part][2 * c]);
    if constexpr (Rope::kBits == 4) {
      rope_scale_ = pinned_address(&stage.scales.of_block[(kLatent + rope_column(worker)) / kMxBlock].at(rope_token));
    }
    scores_ = pinned_address(&shared.scores[score_group][worker.part][0][worker.lane]);
  }

  // Leaves this quarter's part of the stage's scores in shared memory, once wait_for_room() has returned.
  template <class Wait>
  __device__ void operator()(uint32_t stage, Wait wait_for_room) const {
#pragma unroll
    for (int first = 0; first < T::kGroups; first += kGroups) {
      const uint32_t rows = stage + T::row_offset(first * kGroupTokens);
      const uint32_t scales = stage + first * kGroupScaleBytes;
      Partial partial{};
      if constexpr (Rope::kBits == Latent::kBits) add_rope(rows, scales, partial);
      add_latent(rows, scales, partial);
      if constexpr (Latent::kBits == 8) restore(scales, partial);
      if constexpr (Rope::kBits != Latent::kBits) add_rope(rows, scales, partial);
      if (first == 0) wait_for_room();
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const Sums& sums = partial.sums[group];
        ptx::store_shared(scores_ + (first + group) * 32 * sizeof(Sums), float4{sums[0], sums[1], sums[2], sums[3]});
      }
    }
  }

 private:
  using Latent = typename Query::Latent;
  using Rope = typename Query::Rope;
  static constexpr int kLoadOctets = 16 / Latent::kBits;
  static constexpr int kGroupScaleBytes = T::kMxScales ? Multipliers::kGroupBytes : kGroupTokens * sizeof(float);

  // Those multiplied together. Codes that take more instructions to widen also take more registers.
  static constexpr int kGroups = std::is_same_v<Latent, E4m3AsF16> && !T::kFloatScales ? T::kGroups : 2;

  struct Partial {
    Sums sums[kGroups];
    uint32_t nan_marks;
  };

  template <class Codes>
  __device__ static uint32_t load_multiplier(uint32_t from) {
    if constexpr (Codes::kBits == 4) {
      return ptx::prmt(ptx::load_shared<uint16_t>(from), 0, 0x1010);  // ptxas folds this into the multiplication
    } else {
      return 0;
    }
  }

  template <class Codes>
  __device__ static void widen(const uint32_t* octet, uint32_t multiplier, Pairs& pairs, Partial& partial) {
    Codes::along_row(octet, multiplier, pairs);
    if constexpr (std::is_same_v<Codes, Widen<E4m3Codes>>) {
      partial.nan_marks |= Codes::nan_marks(octet[0]) | Codes::nan_marks(octet[1]);
    }
  }

  __device__ void add_latent(uint32_t rows, uint32_t scales, Partial& partial) const {
#pragma unroll
    for (int load = 0; load < kLaneOctets / kLoadOctets; ++load) {
      uint32_t words[kGroups][4];
      uint32_t multipliers[kGroups];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        load_words(words[group], latent_ + rows + T::row_offset(group * kGroupTokens) + load * 64);
        multipliers[group] = load_multiplier<Latent>(scale_ + scales + group * kGroupScaleBytes);
      }
#pragma unroll
      for (int octet = 0; octet < kLoadOctets; ++octet) {
        Pairs pairs[kGroups];
#pragma unroll
        for (int i = 0; i < kGroups; ++i) {
          widen<Latent>(words[i] + octet * Latent::kBits / 4, multipliers[i], pairs[i], partial);
        }
        query_.multiply_latent(load * kLoadOctets + octet, pairs, partial.sums);
      }
    }
  }

  __device__ void add_rope(uint32_t rows, uint32_t scales, Partial& partial) const {
    Sums sums[kGroups / 2] = {};
#pragma unroll
    for (int step = 0; step < kGroups / 2; ++step) {
      uint32_t words[Rope::kBits / 4];
      load_words(words, rope_ + rows + T::row_offset(step * kStepTokens));
      Pairs pairs;
      widen<Rope>(words, load_multiplier<Rope>(rope_scale_ + scales + 2 * step * kGroupScaleBytes), pairs, partial);
      query_.multiply_rope(pairs, sums[step]);
    }
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) {
      if (i / 4 % 2 == rope_group_) partial.sums[i / 4][i % 4] += sums[i / 8][i % 4];
    }
  }

  // Takes products with e4m3 codes to their true size.
  __device__ void restore(uint32_t scales, Partial& partial) const {
    float factor = query_.restore();
    if constexpr (std::is_same_v<Latent, Widen<E4m3Codes>>) {
      if (__any_sync(kAllLanes, (partial.nan_marks & Latent::kNanMarks) != 0)) factor = NAN;
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      float2 pair = {1, 1};
      if constexpr (T::kFloatScales) pair = ptx::load_shared<float2>(scale_ + scales + group * kGroupScaleBytes);
#pragma unroll
      for (int i = 0; i < 4; ++i) partial.sums[group][i] *= (i % 2 == 0 ? pair.x : pair.y) * factor;
    }
  }

  const Query& query_;
  int rope_group_;
  uint32_t latent_;  // the addresses of the lane's first token, in the first stage
  uint32_t rope_;
  uint32_t scale_ = 0;
  uint32_t rope_scale_ = 0;
  uint32_t scores_;
};

template <class T>
__device__ __forceinline__ void run_score_warp(const Call& call, typename T::Shared& shared, int warp) {
  const Problem& problem = call.problem;
  const uint32_t score_group = T::kScoreGroups > 1 ? warp / kGroupWarps : 0;
  if (T::kScoreGroups > 1 && score_group == 0) passed_sums(shared) = no_sums();
  Turns<T> turns;
  for_each_work_item(shared.work, [&](const QueuedItem& queued) {
    const auto stored = StoredQuery::load<typename T::Latent>(call, queued.item, Worker::among(kGroupWarps));
    RunningSums sums = no_sums();
    with_query<T>(stored, shared, score_group, [&]<class Query>(const Query& query) {
      const Worker worker = Worker::among(kGroupWarps);
      const float factor = problem.sm_scale * kLog2E * problem.q_scale.get() * problem.cache.tensor_scale.get();
      const ScoreProduct<T, Query> multiply(shared, query, score_group, worker);
      Softmax<T> softmax(call, shared, queued.item, score_group, worker, factor, sums);
      turns.run_through(queued.item, score_group, [&](int token) {
        wait(shared.loaded[turns.stage().index], turns.stage().phase);
        multiply(turns.stage_offset(), [&] { turns.wait_until_scores_read(shared); });
        ptx::barrier_sync(kScoredBarrier + turns.score_group(),
                          kGroupThreads);  // `score group` itself would spill on sm_80
        const auto scores = softmax.read_scores(turns.stage_offset(), token);
        turns.wait_until_taken(shared);  // late, since only what follows can't overlap with the turn before
        softmax.weigh(scores, turns.stage_offset());
        turns.signal_weighed(shared);
      });
    });
    if (turns.score_group() == score_group) {
      turns.wait_until_taken(shared);
      finish_softmax<T>(call, shared, queued, Worker::among(kGroupWarps), sums);
      turns.signal_weighed(shared);
    }
    turns.pass();
  });
}

}  // namespace lkv::cuda::portable
