// The score warpgroup: scores[row, token] = query . key, and the online softmax. In wgmma's accumulator layout a thread
// has 16 tokens of each of two rows, which are eight apart and are called its sides here.
#pragma once

#include "cuda/decode/hopper_wide/range_checks.cuh"
#include "cuda/decode/hopper_wide/small_weights.cuh"
#include "cuda/decode/hopper_wide/tiles.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace lkv::cuda::wide {

template <class T>
class ScoreConsumer {
 public:
  __device__ ScoreConsumer(const Call& call, Shared& shared, int warp) : call_(call), shared_(shared), warp_(warp) {}

  // The tile scheduler runs here because only between work items does any warp have registers to spare. The loop's
  // first turn only schedules. That puts the scheduler's long code after the tiles', and those where a launch
  // prefetches them.
  __device__ void run(const auto& schedule) {
    const Problem& problem = call_.problem;
    const float scale = problem.sm_scale * kLog2E * problem.q_scale.get() * problem.cache.tensor_scale.get() * T::kLift;
    auto& work = shared_.work;
    QueueCursor queue;
    LKV_KEEP_ROLLED
    for (auto is_first = static_cast<uint32_t>(uniform(1));; is_first = 0) {
      if (is_first == 0) {
        attend(work.queue[queue.index], scale);
        if (uniform(work.queue[queue.index].item.last) != 0) return;
        signal(work.finished[queue.index]);
        queue.step();
      }
      ptx::pin(is_first);  // or the compiler would join the two branches
      if (is_first != 0) {
        if (warp_ == kScoreWarps - 1) gpu::fill_idle_rows<Warp>(call_, schedule);
        run_scheduler(work.queued[0], 0, [&] { start_scheduler(call_, work); });
      }
      wait(work.queued[queue.index], queue.phase);
      const WorkItem& item = work.queue[queue.index].item;
      if (uniform(item.rows) <= 0) return;
      if (uniform(item.last) == 0) queue_item_after(schedule, queue);
    }
  }

 private:
  static constexpr int kHeldSteps = kSlabSteps * kRopeSlab;  // the query's latent part, which stays in registers
  // The log2 of the weight that sets a row's max. fp16 weights sit near the top of their range, so that few underflow.
  // bf16 has range to spare but few bits, so that weight is 1, which it holds exactly.
  static constexpr float kLargestWeight = T::kOperand == Element::kF16 ? 14 : 0;

  using QueueCursor = PipelineState<WorkQueue<kWarps>::kDepth>;
  using Query = uint32_t[kHeldSteps][4];
  using Scores = float[kTileTokens / 2];

  struct Row {
    float row_max = kNoScore;
    float sum = 0;  // of this thread's weights
  };

  __device__ void attend(const QueuedItem& queued, float scale) {
    const WorkItem& item = queued.item;
    const int seen_by_all = store_seen(item);
    Row rows[2];
    Query query;
    load_query(query, scale);
    const int end = uniform(item.end_tile);
    for (int tile = uniform(item.first_tile); tile < end; ++tile) {
      release_stage();
      Scores scores;
      const bool all_live = multiply(query, scores);
#pragma unroll
      for (float& score : scores) score *= scale;
      if (!all_live || seen_by_all < (tile + 1) * kTileTokens) mask(tile, rows, scores);
      softmax(rows, scores);
    }
    epilogue(queued, rows);
    release_stage();
  }

  // The scheduler stays one work item ahead, so that the producers can load the next while this one ends.
  __device__ void queue_item_after(const auto& schedule, QueueCursor queue) const {
    queue.step();
    run_scheduler(shared_.work.finished[queue.index], queue.phase ^ 1,
                  [&] { queue_next_item(call_, schedule, shared_.work, queue); });
  }

  // One lane runs the scheduler, but its whole warp waits on the barrier. After a wait by a single lane, ptxas would
  // no longer assume that the warp has converged, and would keep nothing in uniform registers.
  template <class Step>
  __device__ void run_scheduler(uint64_t& barrier, uint32_t parity, Step step) const {
    if (warp_ != 0) return;
    wait(barrier, parity);
    if (lane_index() == 0) step();
    __syncwarp();
  }

  __device__ static int quad_lane() { return lane_index() % 4; }
  [[nodiscard]] __device__ int row(int side) const { return warp_ * kWarpRows + 8 * side + lane_index() / 4; }
  [[nodiscard]] __device__ StageTile stage() const { return shared_.stage(stage_.index); }
  [[nodiscard]] __device__ StageMetadata& metadata() const { return shared_.metadata[stage_.index]; }

  [[nodiscard]] __device__ QueryRow query_row(const WorkItem& item, int side) const {
    return {call_, item.job, item.first_row + min(row(side), item.rows - 1)};
  }

  // The warp's 16 rows of the stage, for ldmatrix and stmatrix.
  [[nodiscard]] __device__ Fragments fragments() const {
    return {stage(), Octet{static_cast<uint32_t>(warp_ * kWarpRows + lane_index() % 16),
                           static_cast<uint32_t>(lane_index() / 16)}};
  }

  // Stores how many tokens each row may attend to, for mask(), and returns the least among the warp's rows.
  [[nodiscard]] __device__ int store_seen(const WorkItem& item) const {
    const int side = quad_lane() % 2;
    const int seen = query_row(item, side).seen(call_.problem, item.job);
    if (quad_lane() < 2) shared_.seen[row(side)] = seen;
    return __reduce_min_sync(kAllLanes, seen);
  }

  // Tells the value warps that the score product is under way. That only paces them and passes no data, so one lane may
  // arrive for its warp. The branch also stops ptxas from folding the two swap_ends() of a product into one, which
  // would need more registers than there are. So it stays even for quantized caches, where nobody needs the signal.
  __device__ void report_start() const {
    if (lane() == 0) signal(shared_.score_started[stage_.index]);
    // PTX requires that some thread waits on each phase of an mbarrier, and the value warps skip some phases.
    wait(shared_.score_started[stage_.index], stage_.phase);
  }

  __device__ void release_stage() {
    signal(shared_.scored[stage_.index]);
    stage_.step();
  }

  // Moves the queries out of their stage: the latent part into registers, and the rope part to a tile of its own. The
  // last step is stored XORed with the first, for swap_ends().
  __device__ void load_query(Query& query, float scale) const {
    QueryCheck check;
    wait(shared_.full[stage_.index], stage_.phase);
    report_start();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int group = 2 * warp_ + i / Sweep::kPerAtom;
      const Sweep sweep(i % Sweep::kPerAtom, lane_index());
      const uint32_t to = RopeQueryTile(shared_.rope_queries[group]).at(sweep);
      const StageTile from = stage().from(Group{group}).from(Slab{kRopeSlab});
      const auto octet = from.load<uint4>(sweep);
      ptx::store_shared(to, octet);
      if constexpr (T::kChecksRange) check.add({octet.x, octet.y, octet.z, octet.w});
    }
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) ptx::ldmatrix(query[step], fragments().at(step));
    if constexpr (T::kChecksRange) {
#pragma unroll
      for (const auto& step : query) check.add(step);
      check.finish(call_, scale);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) query[kHeldSteps - 1][i] ^= query[0][i];
    ptx::pin(query[kHeldSteps - 1]);
    ptx::async_proxy_fence();
    ptx::barrier_sync(kScoreBarrier, 32 * kScoreWarps);
  }

  // wgmma can't take operands from a thread's first 24 registers, which leaves room for all steps of the query but one.
  // So the first and the last step take turns in the same four registers. Their XOR is never an operand and can stay
  // among those 24, and applying it turns either step into the other.
  __device__ static void swap_ends(Query& query) {
#pragma unroll
    for (int i = 0; i < 4; ++i) query[0][i] ^= query[kHeldSteps - 1][i];
    ptx::pin(query[0]);
  }

  // Computes the tile's scores, and returns whether all of its tokens exist. The stage's metadata is read while the
  // product runs. A stage of residuals takes a further turn of the loop, which adds the rounded tile's scores.
  __device__ bool multiply(Query& query, Scores& scores) {
    const KMajorOperand rope(RopeQueryTile{shared_.rope_queries});
    for (bool add = false;; add = true) {
      const KMajorOperand keys(stage());
      wait(shared_.full[stage_.index], stage_.phase);
      ptx::wgmma_fence();
      ptx::wgmma<T::kOperand>(scores, query[0], keys.at(0), add);
      ptx::wgmma_commit();
#pragma unroll
      for (int step = 1; step < kHeldSteps - 1; ++step) {
        ptx::wgmma<T::kOperand>(scores, query[step], keys.at(step), true);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      swap_ends(query);
      ptx::wgmma_fence();
      ptx::wgmma<T::kOperand>(scores, query[0], keys.at(kHeldSteps - 1), true);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        ptx::wgmma_shared<T::kOperand>(scores, rope.at(step), keys.at(kHeldSteps + step), true);
      }
      ptx::wgmma_commit();
      report_start();
      const auto live = ptx::load_shared<uint2>(ptx::shared_address(metadata().live));
      const bool all_live = __all_sync(kAllLanes, (live.x & live.y) == ~0U);
      const bool residual = T::kResiduals && __any_sync(kAllLanes, metadata().residual != 0);
      ptx::wgmma_wait<0>();
      ptx::pin(scores);
      swap_ends(query);
      if (!residual) return all_live;
      release_stage();
    }
  }

  // Sets the scores of absent and causally hidden tokens to -inf. An index outside the cache makes the rows NaN.
  __device__ void mask(int tile, Row (&rows)[2], Scores& scores) const {
    const auto masks = ptx::load_shared<uint4>(ptx::shared_address(&metadata()));  // x, y: live. z, w: bad
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if ((masks.z | masks.w) != 0) rows[side].sum = NAN;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int left = max(shared_.seen[row(side)] - tile * kTileTokens - 32 * half, 0);
        const uint32_t seen = left < 32 ? (1U << left) - 1 : ~0U;
        const uint32_t visible = ((half == 0 ? masks.x : masks.y) & seen) >> 2 * quad_lane();
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          if ((visible >> (i / 2 * 8 + i % 2) & 1) == 0) scores[16 * half + i / 2 * 4 + 2 * side + i % 2] = -INFINITY;
        }
      }
    }
  }

  // One step of the online softmax: updates each row's max and sum, and stores its rescale and its weights.
  __device__ void softmax(Row (&rows)[2], const Scores& scores) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float peaks[2] = {scores[2 * side], scores[2 * side + 1]};
#pragma unroll
      for (int i = 2; i < 16; ++i) peaks[i % 2] = fmaxf(peaks[i % 2], scores[i / 2 * 4 + 2 * side + i % 2]);
      const float peak = max_over_lanes(fmaxf(peaks[0], peaks[1]), 1, 4);
      // Rescaling is slow, so the row max moves only for a weight twice as large. A weight that dominates its row is
      // then still exact.
      const float wanted = kLargestWeight == 0 ? peak : __fadd_ru(peak, -kLargestWeight);
      const float row_max = wanted - rows[side].row_max >= 1 ? wanted : rows[side].row_max;
      const float rescale = ptx::ex2(rows[side].row_max - row_max);
      rows[side].row_max = row_max;
      rows[side].sum *= rescale;
      metadata().rescales[row(side)] = rescale;
    }
    // The weights overwrite the rope slab, so every warp's product must have finished reading it.
    ptx::barrier_sync(kScoreBarrier, 32 * kScoreWarps);
    if constexpr (kLeastKind<T> != kNormalWeight) {
      WeightKind least = kNormalWeight;
      if (const float log = least_log(rows, scores); __any_sync(kAllLanes, log < kLeastNormalLog)) {
        const bool may_have_tiny = kLeastKind<T> == kTinyWeight && __any_sync(kAllLanes, log < kLeastSmallLog);
        if (__any_sync(kAllLanes, store_weights<kLeastKind<T>>(rows, scores))) {
          least = may_have_tiny ? kTinyWeight : kSmallWeight;
        }
      } else {
        store_weights<kNormalWeight>(rows, scores);
      }
      if (lane() == 0) metadata().least_kinds[warp_] = least;
    } else {
      store_weights<kNormalWeight>(rows, scores);
    }
    ptx::async_proxy_fence();
  }

  [[nodiscard]] __device__ static float least_log(const Row (&rows)[2], const Scores& scores) {
    float least[2] = {scores[0], scores[2]};
#pragma unroll
    for (int i = 1; i < kTileTokens / 2; ++i) least[i / 2 % 2] = fminf(least[i / 2 % 2], scores[i]);
    return fminf(least[0] - rows[0].row_max, least[1] - rows[1].row_max);
  }

  // Returns whether the thread stored a small or tiny weight other than zero.
  template <WeightKind Least>
  __device__ bool store_weights(Row (&rows)[2], const Scores& scores) const {
    uint32_t highest = 0;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      uint32_t weights[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Row& mine = rows[i % 2];
        const int first = 8 * step + 2 * i;
        weights[i] = stored_weights<T::kOperand, Least>(
            {scores[first] - mine.row_max, scores[first + 1] - mine.row_max}, mine.sum);
      }
      ptx::stmatrix(fragments().at(kWeightSlab * kSlabSteps + step), weights);
      highest = __vimax3_u16x2(__vimax3_u16x2(weights[0], weights[1], weights[2]), weights[3], highest);
    }
    return max(highest >> 16, highest & 0xffff) > 0x8000;
  }

  // Gives the value warps each row's normalizer, and writes its lse, or for split-KV its partial result's log sum. The
  // first two lanes of a quad take one of its rows each.
  __device__ void epilogue(const QueuedItem& queued, const Row (&rows)[2]) const {
    const Problem& problem = call_.problem;
    const WorkItem& item = queued.item;
    const int side = quad_lane() % 2;
    const float sums[2] = {sum_over_lanes(rows[0].sum, 1, 4), sum_over_lanes(rows[1].sum, 1, 4)};
    const QueryRow mine = query_row(item, side);
    const RowTotal total(problem, item, mine.head, side == 0 ? rows[0].row_max : rows[1].row_max,
                         side == 0 ? sums[0] : sums[1]);
    if (quad_lane() >= 2) return;
    metadata().factors[row(side)] = total.normalizer * problem.cache.tensor_scale.get() * T::kLift;
    if (row(side) >= item.rows) return;
    if (item.whole()) {
      write_lse(problem, mine, total.log_sum * kLn2);
    } else {
      uint8_t* slot = call_.partials + queued.slot * partial_layout().bytes();
      reinterpret_cast<float*>(slot + partial_layout().log_sums())[row(side)] = total.log_sum;
    }
  }

  const Call& call_;
  Shared& shared_;
  int warp_;
  PipelineState<kStages> stage_;
};

}  // namespace lkv::cuda::wide
