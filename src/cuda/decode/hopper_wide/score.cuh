// The score warps: scores[row, token] = query . tile, and the running softmax. A thread has 16 tokens of two rows.
#pragma once

#include "cuda/decode/hopper_wide/layout.cuh"
#include "cuda/decode/residual.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace lkv::cuda::wide {

template <class T>
class ScoreConsumer {
 public:
  __device__ ScoreConsumer(const Call& call, Shared& shared, int warp) : call_(call), shared_(shared), warp_(warp) {}

  __device__ void run() {
    const Problem& problem = call_.problem;
    const float scale = problem.sm_scale * kLog2E * problem.q_scale.get() * problem.cache.tensor_scale.get();
    PipelineState<WorkQueue<kWarps>::kDepth> queue;
    run_scheduler(shared_.work.queued[0], 0, [&] { start_scheduler(call_, shared_.work); });
    for_each_work_item(shared_.work, [&](const QueuedItem& queued) {
      const WorkItem& item = queued.item;
      // Only between work items has any warp the registers to walk the schedule. The filling needs it a work item
      // ahead.
      queue.step();
      if (uniform(item.last) == 0) {
        run_scheduler(shared_.work.finished[queue.index], queue.phase ^ 1,
                      [&] { queue_next_item(call_, shared_.work, queue); });
      }
      const int seen_by_all = note_seen(item);
      Row rows[2];
      Query query;
      take_query(query);
      const int end = uniform(item.end_tile);
      for (int tile = uniform(item.first_tile); tile < end; ++tile) {
        hand_over();
        Scores scores;
        const bool all_live = multiply(query, scores);
#pragma unroll
        for (float& score : scores) score *= scale;
        if (!all_live || seen_by_all < (tile + 1) * kTileTokens) mask(tile, rows, scores);
        weigh(rows, scores);
      }
      finish(queued, rows);
      hand_over();
    });
  }

 private:
  static constexpr int kHeldSteps = 4 * kRopeSlab;
  // In powers of two. fp16 weights sit near the top of their range. bf16 has range to spare but few bits, so its
  // heaviest weight is exactly 1.
  static constexpr float kHeaviest = T::kOperand == Element::kF16 ? 14 : 0;

  using Query = uint32_t[kHeldSteps][4];
  using Scores = float[kTileTokens / 2];

  struct Row {
    float row_max = kNoScore;
    float sum = 0;  // of this thread's weights
  };

  // The whole warp waits: after a lone lane's wait, the compiler would keep nothing in uniform registers.
  template <class Step>
  __device__ void run_scheduler(uint64_t& barrier, uint32_t parity, Step step) const {
    if (warp_ != 0) return;
    wait(barrier, parity);
    if (lane_index() == 0) step();
    __syncwarp();
  }

  __device__ static int quad_lane() { return lane_index() % 4; }
  [[nodiscard]] __device__ int row(int side) const { return warp_ * kWarpRows + 8 * side + lane_index() / 4; }
  [[nodiscard]] __device__ uint32_t stage() const { return ptx::shared_address(shared_.stages[stage_.index]); }
  [[nodiscard]] __device__ StageMetadata& metadata() const { return shared_.metadata[stage_.index]; }

  [[nodiscard]] __device__ QueryRow query_row(const WorkItem& item, int side) const {
    return {call_, item.job, item.first_row + min(row(side), item.rows - 1)};
  }

  // This lane's address for moving one step of the warp's rows with ldmatrix or stmatrix.
  [[nodiscard]] __device__ uint32_t fragment(int step) const {
    const uint32_t first = stage() + octet_offset(warp_ * kWarpRows + lane_index() % 16, lane_index() / 16);
    return (first ^ step % 4 * 32) + step / 4 * kAtomBytes;
  }

  // Returns how many tokens all of the warp's rows see.
  [[nodiscard]] __device__ int note_seen(const WorkItem& item) const {
    const int side = quad_lane() % 2;
    const int seen = query_row(item, side).seen(call_.problem, item.job);
    if (quad_lane() < 2) shared_.seen[row(side)] = seen;
    return __reduce_min_sync(kAllLanes, seen);
  }

  // This only paces the value warps, and hands them no data, so one lane may speak for its warp. Its branch also keeps
  // ptxas from folding a product's two swaps into one, for which it lacks the registers, so every format keeps it.
  __device__ void report_start() const {
    if (lane() == 0) signal(shared_.started[stage_.index]);
    // PTX wants a waiter for every phase, and the value warps skip some.
    wait(shared_.started[stage_.index], stage_.phase);
  }

  __device__ void hand_over() {
    signal(shared_.scored[stage_.index]);
    stage_.step();
  }

  // The last step is kept as its difference from the first: see swap_ends.
  __device__ void take_query(Query& query) const {
    wait(shared_.filled[stage_.index], stage_.phase);
    report_start();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int group = 2 * warp_ + i / 2;
      const int byte = i % 2 * 512 + 16 * lane_index();
      ptx::store_shared(ptx::shared_address(shared_.rope_queries[group]) + byte,
                        ptx::load_shared<uint4>(stage() + group * kGroupBytes + kRopeSlab * kAtomBytes + byte));
    }
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) ptx::ldmatrix(query[step], fragment(step));
#pragma unroll
    for (int i = 0; i < 4; ++i) query[kHeldSteps - 1][i] ^= query[0][i];
    ptx::pin(query[kHeldSteps - 1]);
    ptx::async_proxy_fence();
    ptx::barrier_sync(kScoreBarrier, 32 * kScoreWarps);
  }

  // wgmma can't use a thread's first 24 registers, which leaves room for all steps but one. So the first and the last
  // take turns in the same registers, and only the bits in which they differ are kept among those 24.
  __device__ static void swap_ends(Query& query) {
#pragma unroll
    for (int i = 0; i < 4; ++i) query[0][i] ^= query[kHeldSteps - 1][i];
    ptx::pin(query[0]);
  }

  // Returns whether all of the tile's tokens are there. The notes are read while the product ends.
  __device__ bool multiply(Query& query, Scores& scores) {
    const ptx::Descriptor rope = along_rows(ptx::shared_address(shared_.rope_queries), kAtomBytes);
    for (bool add = false;; add = true) {
      const ptx::Descriptor tile = along_rows(stage());
      wait(shared_.filled[stage_.index], stage_.phase);
      ptx::wgmma_fence();
      ptx::wgmma<T::kOperand>(scores, query[0], tile, add);
      ptx::wgmma_commit();
#pragma unroll
      for (int step = 1; step < kHeldSteps - 1; ++step) {
        ptx::wgmma<T::kOperand>(scores, query[step], tile + step_offset(step), true);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      swap_ends(query);
      ptx::wgmma_fence();
      ptx::wgmma<T::kOperand>(scores, query[0], tile + step_offset(kHeldSteps - 1), true);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        ptx::wgmma_shared<T::kOperand>(scores, rope + step_offset(step), tile + step_offset(kHeldSteps + step), true);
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
      hand_over();
    }
  }

  __device__ void mask(int tile, Row (&rows)[2], Scores& scores) const {
    const auto marks = ptx::load_shared<uint4>(ptx::shared_address(&metadata()));
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if ((marks.z | marks.w) != 0) rows[side].sum = NAN;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int left = max(shared_.seen[row(side)] - tile * kTileTokens - 32 * half, 0);
        const uint32_t seen = left < 32 ? (1U << left) - 1 : ~0U;
        const uint32_t kept = ((half == 0 ? marks.x : marks.y) & seen) >> 2 * quad_lane();
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          if ((kept >> (i / 2 * 8 + i % 2) & 1) == 0) scores[16 * half + i / 2 * 4 + 2 * side + i % 2] = -INFINITY;
        }
      }
    }
  }

  // The weights take the place of the tile's rope part, which only the scores needed.
  __device__ void weigh(Row (&rows)[2], const Scores& scores) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float peaks[2] = {scores[2 * side], scores[2 * side + 1]};
#pragma unroll
      for (int i = 2; i < 16; ++i) peaks[i % 2] = fmaxf(peaks[i % 2], scores[i / 2 * 4 + 2 * side + i % 2]);
      const float peak = max_over_lanes(fmaxf(peaks[0], peaks[1]), 1, 4);
      const float row_max = fmaxf(rows[side].row_max, kHeaviest == 0 ? peak : __fadd_ru(peak, -kHeaviest));
      const float rescale = ptx::ex2(rows[side].row_max - row_max);
      rows[side].row_max = row_max;
      rows[side].sum *= rescale;
      metadata().rescales[row(side)] = rescale;
    }
    ptx::barrier_sync(kScoreBarrier, 32 * kScoreWarps);  // no warp's product still reads the rope part
    uint32_t lightest = ~0U;
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      uint32_t weights[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Row& mine = rows[i % 2];
        const float first = ptx::ex2(scores[8 * step + 2 * i] - mine.row_max);
        const float second = ptx::ex2(scores[8 * step + 2 * i + 1] - mine.row_max);
        weights[i] = pair_from_floats<T::kOperand>(first, second);
        mine.sum += first + second;
      }
      ptx::stmatrix(fragment(4 * kRopeSlab + step), weights);
      lightest = __vimin3_u16x2(__vimin3_u16x2(weights[0], weights[1], weights[2]), weights[3], lightest);
    }
    if constexpr (T::kOperand == Element::kF16) {
      const bool underflows = __any_sync(kAllLanes, has_underflow(lightest));
      if (lane() == 0) metadata().underflows[warp_] = underflows;
    }
    ptx::async_proxy_fence();
  }

  // Two lanes of a quad take a row each.
  __device__ void finish(const QueuedItem& queued, const Row (&rows)[2]) const {
    const Problem& problem = call_.problem;
    const WorkItem& item = queued.item;
    const int side = quad_lane() % 2;
    const float sums[2] = {sum_over_lanes(rows[0].sum, 1, 4), sum_over_lanes(rows[1].sum, 1, 4)};
    const QueryRow mine = query_row(item, side);
    const RowTotal total(problem, item, mine.head, side == 0 ? rows[0].row_max : rows[1].row_max,
                         side == 0 ? sums[0] : sums[1]);
    if (quad_lane() >= 2) return;
    metadata().factors[row(side)] = total.normalizer * problem.cache.tensor_scale.get();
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
