// The score consumers. Their warpgroups take tiles in turn, compute the scores, and pass softmax weights on to the
// value warps.
#pragma once

#include "cuda/decode/hopper_narrow/product.cuh"
#include "cuda/decode/hopper_narrow/rescore.cuh"
#include "cuda/decode/hopper_narrow/softmax.cuh"

namespace lkv::cuda::narrow {

template <class T>
class ScoreConsumer {
 public:
  __device__ ScoreConsumer(const Call& call, const RowCopy& copy, typename T::Shared& shared, int warp)
      : call_(call),
        copy_(copy),
        shared_(shared),
        group_(warp / kGroupWarps),
        warp_(warp % kGroupWarps),
        token_(static_cast<int>(pinned(kWarpTokens * warp_ + token_of_quad(copy, quad_index())))),
        product_(call, copy, shared, token_),
        stage_(copy, group_),
        handoff_{group_} {}

  __device__ void run() {
    int skip = group_;  // tiles until this warpgroup's turn
    for_each_work_item(shared_.work, [&](const QueuedItem& queued) {
      const WorkItem& item = queued.item;
      if (uniform(queued.new_rows) != 0) stage_query<T>(call_, item, shared_, group_);
      find_limits();
      Softmax<T> softmax(shared_, group_, warp_);
      const int first = uniform(item.first_tile);
      const int end = uniform(item.end_tile);
      int tile = first + skip;
      for (; tile < end; tile += T::kScoreGroups)
        process_tile(item, tile, tile == first, tile + T::kScoreGroups >= end, softmax);
      skip = tile - end;
    });
  }

 private:
  using Handoff = typename T::Handoff;
  using Scales = typename T::Scales;
  using Product = ScoreProduct<T>;
  using Tokens = WarpTokens<T>;

  // The factors of the thread's sums, for each part of its two tokens, and a bound on the latent and rope scales that
  // tells whether fp16 operands are exact enough.
  struct Scaling {
    float factors[Product::kParts][2];
    float largest_factor = 1;
  };

  __device__ void process_tile(const WorkItem& item, int tile, bool is_first, bool is_last, Softmax<T>& softmax) {
    const Tokens tokens{shared_.metadata[stage_.index], stage_.row(kWarpTokens * warp_)};
    Handoff& handoff = shared_.handoffs[handoff_.index];
    wait_for_tile();

    typename Product::Sums sums;
    product_.start(tokens, handoff, sums);
    Scores<T> scores;
    load_rows(scores.factors, shared_.query_factors);
    const auto summary = ptx::load_shared<TileSummary>(ptx::shared_address(&tokens.metadata.summary));
    const Scaling scaling = read_scales(tokens, summary, handoff, scores.magnitudes);
    const bool inexact = T::kQuantized && scaling.largest_factor * inverse_safe_factor_ > 1;
    const bool masks = ((summary.live[0] & summary.live[1]) != kAllLanes) | (tile >= first_masked_tile_);
    const bool is_usual = !__any_sync(kAllLanes, inexact | masks);
    // This wait overlaps the last wgmma. But it must follow any scoring again, or the warpgroups would take turns at
    // it.
    typename Softmax<T>::Previous previous;
    if (is_usual || !T::kQuantized) previous = wait_for_previous();
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
    add_parts(sums, scaling, scores.sums);

    if (!is_usual) {
      const auto token = static_cast<int>(pinned(token_));
      scores.apply_factors();
      if constexpr (T::kQuantized) {
        if (__any_sync(kAllLanes, inexact)) [[unlikely]]
          score_again(item, tile, token, handoff, scores.sums);
        previous = wait_for_previous();
      }
      mask(summary, tile, token, scores.sums);
    }

    // threadIdx is slow to read, and the next tile waits meanwhile. But with 256 columns it saves a register.
    const bool stores_row_maxes = T::kLatent == 512 ? token_ == 0 : threadIdx.x % kGroupThreads < 4;
    softmax.write_weights(
        scores, previous, is_first, stores_row_maxes, [&] { return may_be_mostly_zeros(item, tokens, scores); },
        handoff);
    if (is_last) softmax.write_totals(handoff);
    if (T::kExpands) signal(shared_.stage_empty[stage_.index]);  // first, so that stages are freed in order
    signal(shared_.handoff_full[handoff_.index]);
    stage_.step(T::kScoreGroups);
    handoff_.step(T::kScoreGroups);
  }

  // The row maxima come from the previous tile, which another warpgroup has.
  [[nodiscard]] __device__ typename Softmax<T>::Previous wait_for_previous() const {
    const PipelineState<T::kHandoffs> before = places_before(handoff_, 1);
    wait(shared_.handoff_full[before.index], before.phase);
    return {shared_.handoffs[before.index], warp_};
  }

  // Both barriers are tested before either is waited for, since the latencies of two tests overlap and those of two
  // waits do not.
  __device__ void wait_for_tile() const {
    const uint32_t loaded = ptx::shared_address(&shared_.stage_full[stage_.index]);
    if constexpr (T::kExpands) {
      const uint32_t used = ptx::shared_address(&shared_.handoff_empty[handoff_.index]);
      if (ptx::mbarrier_test(used, handoff_.phase ^ 1) & ptx::mbarrier_test(loaded, stage_.phase)) return;
      ptx::mbarrier_wait(used, handoff_.phase ^ 1);
    }
    ptx::mbarrier_wait(loaded, stage_.phase);
  }

  __device__ Scaling read_scales(const Tokens& tokens, const TileSummary& summary, Handoff& handoff,
                                 float (&magnitudes)[2]) const {
    Scaling scaling;
    [[maybe_unused]] float ratios[2];  // lane c of a quad has those of block c
    if constexpr (T::kMxScales) scaling.largest_factor = summary.largest_factor;
    if constexpr (T::kFloatScales) scaling.largest_factor = 0;
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      scaling.factors[Product::kParts - 1][t] = 1;
      if constexpr (T::kMxScales) {
        const auto factors = ptx::load_shared<float2>(ptx::shared_address(&tokens.metadata.factors[token_ + 8 * t]));
        magnitudes[t] = scaling.factors[0][t] = factors.x;
        if (T::kScalesRope) scaling.factors[1][t] = factors.y;
      }
      if constexpr (T::kFloatScales) {
        const SharedTile<BlockScales> stored = block_scales<T::kLatent>(product_.codes(tokens, t));
        const FloatScales scales(stored.load<float4>(0));
#pragma unroll
        for (int i = 0; i < Product::kLatentParts; ++i) scaling.factors[i][t] = __uint_as_float(scales.word(i));
        magnitudes[t] = scales.factor();
        scaling.largest_factor = fmaxf(scaling.largest_factor, FloatScales::kLargestRatio * magnitudes[t]);
        ratios[t] = stored.load<float>(quad_lane()) * ptx::rcp(magnitudes[t]);
      }
    }
    if constexpr (T::kFloatScales) {
      if (__any_sync(kAllLanes, fminf(fabsf(ratios[0]), fabsf(ratios[1])) < FloatScales::kLeastExactRatio)) {
#pragma unroll
        for (int t = 0; t < 2; ++t) refit_to_nonzero_blocks(product_.codes(tokens, t), magnitudes[t], ratios[t]);
      }
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        handoff.ratios[quad_lane()][16 * warp_ + 8 * t + quad_index()] =
            static_cast<uint16_t>(ptx::f16x2_from_floats(ratios[t], 0));
      }
    }
    return scaling;
  }

  __device__ static void add_parts(const typename Product::Sums& sums, const Scaling& scaling,
                                   float (&total)[T::kSums]) {
#pragma unroll
    for (int i = 0; i < T::kSums; ++i) {
      constexpr int kLast = Product::kParts - 1;
      total[i] = sums[kLast][i] * scaling.factors[kLast][token_of_sum(i)];
#pragma unroll
      for (int part = 0; part < kLast; ++part) total[i] += sums[part][i] * scaling.factors[part][token_of_sum(i)];
    }
  }

  // Whether the operands of one of the thread's tokens may be far smaller than its magnitude suggests. If such a token
  // sets the row max, weights that underflow can matter. The test is a cautious sample: among the first codes of the
  // token's first four blocks, one should be near the largest scale. Absent tokens, which have the least magnitude, are
  // exempt. A very long work item always counts, since its many small errors could add up.
  __device__ bool may_be_mostly_zeros(const WorkItem& item, const Tokens& tokens, const Scores<T>& scores) const {
    constexpr uint32_t kLargestDrop = 4;
    constexpr int kMostTiles = 256;
    bool suspect = item.end_tile - item.first_tile > kMostTiles;
    if constexpr (T::kMxScales) {
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        const auto codes = product_.codes(tokens, t).template load<uint32_t>(0);
        const auto drop = SharedTile<BlockDrops>(tokens.metadata.drops[token_ + 8 * t]).load<uint8_t>(quad_lane());
        const uint32_t lanes = __ballot_sync(kAllLanes, (codes & 0x66666666U) != 0 && drop <= kLargestDrop);
        suspect |= (lanes >> 4 * quad_index() & 15) == 0 && scores.magnitudes[t] > Scales::kLeastFactor;
      }
    }
    return suspect;
  }

  // A writer may give a block of zeros any scale, which must not push the token's other blocks out of fp16's range.
  __device__ static void refit_to_nonzero_blocks(SharedTile<LaneCodes> lane_codes, float& magnitude, float& ratio) {
    const SharedTile<BlockCodes> blocks = block_codes(lane_codes);
    const SharedTile<BlockScales> scales = block_scales<T::kLatent>(lane_codes);
    uint32_t codes = 0;
#pragma unroll 2
    for (int byte = 0; byte < kDsBlock; byte += 16) {
      const auto vector = blocks.load<uint4>(quad_lane(), byte);
      codes |= vector.x | vector.y | vector.z | vector.w;
    }
    const float scale = (codes & 0x7f7f7f7fU) != 0 ? scales.load<float>(quad_lane()) : 0;
    magnitude = FloatScales::factor_of(magnitude_bits(max_over_lanes(fabsf(scale), 1, 4)));
    ratio = scale * ptx::rcp(magnitude);
  }

  // Finds from which tile on this query needs masking, and up to which cache factor fp16 operands are exact enough for
  // it: while a tile's largest_factor times inverse_safe_factor_ is at most 1, no score moves by 1e-3.
  __device__ void find_limits() {
    constexpr float kSafeError = 0x1p-11F;
    float errors[T::kScoreRows] = {};
    int seen[T::kScoreRows];
    if constexpr (T::kQuantized) load_rows(errors, shared_.query_errors);
    load_rows(seen, shared_.seen);
#pragma unroll
    for (int r = 1; r < T::kScoreRows; ++r) {
      errors[0] = fmaxf(errors[0], errors[r]);
      seen[0] = min(seen[0], seen[r]);
    }
    if constexpr (T::kQuantized) inverse_safe_factor_ = max_over_warp(errors[0] * (T::Latent::kLargest / kSafeError));
    first_masked_tile_ = __reduce_min_sync(kAllLanes, seen[0] / kTileTokens);
  }

  // A bad index turns its request into NaN.
  __device__ void mask(const TileSummary& summary, int tile, int token, float (&scores)[T::kSums]) const {
    int seen[T::kScoreRows];
    load_rows(seen, shared_.seen);
    const uint32_t live = (token % 2 == 0 ? summary.live[0] : summary.live[1]) >> token / 2;
    const float masked = summary.bad != 0 ? NAN : -INFINITY;
#pragma unroll
    for (int i = 0; i < T::kSums; ++i) {
      const int t = token_of_sum(i);
      if ((live >> 4 * t & 1) == 0 || tile * kTileTokens + token + 8 * t >= seen[row_of_sum(i)]) scores[i] = masked;
    }
  }

  // The new scores wait in the thread's part of the handoff, which is not yet in use, since registers are short.
  __device__ void score_again(const WorkItem& item, int tile, int token, Handoff& handoff,
                              float (&scores)[T::kSums]) const {
    const auto place_of = [&](int row) {
      return ptx::shared_address(&(row % 16 == 0 ? handoff.weights : handoff.residuals)[warp_][row / 16][lane_index()]);
    };
    const auto row_of = [&](int own) {
      return ring_row<T>(call_, copy_, shared_, item.job, tile * kTileTokens + static_cast<int>(pinned(own)),
                         stage_.row(static_cast<int>(pinned(own))));
    };
    constexpr int kBlocks = T::kRows == 16 && T::kLatent == 512 ? 2 : 1;
    LKV_KEEP_ROLLED
    for (int row = 0; row < T::kRows; row += 8 * kBlocks) {
      float fours[kBlocks][4] = {};
      if (row < uniform(item.rows)) rescore<T>(call_, item, {row_of(token), row_of(token + 8)}, row, fours);
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        ptx::store_shared(place_of(row + 8 * i), float4{fours[i][0], fours[i][1], fours[i][2], fours[i][3]});
      }
    }
#pragma unroll
    for (int i = 0; i < T::kSums; i += 4) {
      const auto four = ptx::load_shared<float4>(place_of(2 * i));
      scores[i] = four.x, scores[i + 1] = four.y, scores[i + 2] = four.z, scores[i + 3] = four.w;
    }
    __syncwarp();
  }

  const Call& call_;
  const RowCopy& copy_;
  typename T::Shared& shared_;
  int group_;
  int warp_;   // within the group
  int token_;  // the first of the thread's two, which are 8 apart
  Product product_;
  float inverse_safe_factor_ = 0;
  int first_masked_tile_ = 0;
  StageCursor<T> stage_;
  PipelineState<T::kHandoffs> handoff_;
};

}  // namespace lkv::cuda::narrow
