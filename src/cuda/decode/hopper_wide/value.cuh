// The value warps: out[row, column] += weights . tile. Each warpgroup has half of the columns.
#pragma once

#include "cuda/decode/hopper_wide/producer.cuh"
#include "cuda/decode/hopper_wide/repair.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace lkv::cuda::wide {

template <class T>
class ValueConsumer {
 public:
  __device__ ValueConsumer(const Call& call, const TensorMaps& tensor_maps, Shared& shared, int warp)
      : call_(call), shared_(shared), producer_(call, tensor_maps, shared, warp), half_(warp / 4) {}

  __device__ void run() {
    // The filling runs two stages ahead, and a work item opens with its queries. So this many turns have no product.
    int idle_turns = kStages;
    for_each_work_item(shared_.work, [&](const QueuedItem& queued) {
      Out out = {};
      uint32_t largest = 0;
      for (int tiles = uniform(queued.item.end_tile - queued.item.first_tile); tiles > 0;) {
        producer_.refill();
        if (idle_turns > 0) {
          if (--idle_turns == 0) take_stage();
        } else if (take_stage(); !holds_residuals()) {
          rescale(out);
          // A warp with codes to widen has no time to wait.
          if (--tiles > 0 && !T::kQuantized) let_scores_go_first();
          start_product(out);
          if constexpr (kRepairs) follow_values(largest);
        }
        producer_.complete();
        ptx::wgmma_wait<0>();
        ptx::pin(out);
      }
      finish(queued, out, largest);
      idle_turns = 1;
    });
  }

 private:
  static constexpr int kHalfColumns = kLatent / 2;
  static constexpr int kHalfPackets = kHalfColumns / kPacketColumns;
  static constexpr bool kRepairs = T::kOperand == Element::kF16;
  using Out = float[kHalfColumns / 2];

  __device__ static constexpr int side_of(int sum) { return sum / 2 % 2; }
  __device__ static int first_row() { return static_cast<int>(thread_number() / 32 % 4) * kWarpRows; }
  __device__ static int row(int side) { return first_row() + 8 * side + lane() / 4; }
  [[nodiscard]] __device__ uint32_t stage() const { return ptx::shared_address(shared_.stages[stage_.index]); }
  [[nodiscard]] __device__ uint32_t columns() const { return stage() + half_ * (kRopeSlab / 2 * kAtomBytes); }
  [[nodiscard]] __device__ const StageMetadata& metadata() const { return shared_.metadata[stage_.index]; }

  [[nodiscard]] __device__ bool holds_residuals() const {
    return T::kResiduals && uniform(static_cast<int>(metadata().residual)) != 0;
  }

  // Moves to the next stage, once the score warps are done with it.
  __device__ void take_stage() {
    stage_.step();
    wait(shared_.scored[stage_.index], stage_.phase);
  }

  __device__ void rescale(Out& out) const {
    const float rescales[2] = {metadata().rescales[row(0)], metadata().rescales[row(1)]};
    if (__all_sync(kAllLanes, rescales[0] == 1 && rescales[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < kHalfColumns / 2; ++i) out[i] *= rescales[side_of(i)];
  }

  // If the next tile is in, its scores take the tensor cores first, and this product runs during their softmax. The
  // warpgroup decides as one: a product that only some warps have started may stand in the way of those scores.
  __device__ void let_scores_go_first() const {
    PipelineState<kStages> next = stage_;
    next.step();
    const bool filled = ptx::mbarrier_test(ptx::shared_address(&shared_.filled[next.index]), next.phase);
    if (ptx::barrier_any(kValueBarrier + half_, 128, filled)) wait(shared_.started[next.index], next.phase);
  }

  __device__ void start_product(Out& out) const {
    const ptx::Descriptor weights = along_rows(stage() + kRopeSlab * kAtomBytes);
    const ptx::Descriptor values = ptx::descriptor(columns(), kAtomBytes, kGroupBytes, ptx::Swizzle::k128);
    ptx::pin(out);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kTileTokens / 16; ++step) {
      ptx::wgmma_shared<T::kOperand, ptx::Major::kK, ptx::Major::kMN>(out, weights + step_offset(step),
                                                                      values + 2 * step * kGroupBytes, true);
    }
    ptx::wgmma_commit();
  }

  // A warp looks at its warpgroup's columns of 16 tokens, in the tiles where a weight underflows.
  __device__ void follow_values(uint32_t& largest) const {
    if (uniform(ptx::load_shared<int>(ptx::shared_address(metadata().underflows))) == 0) return;
    LKV_KEEP_ROLLED
    for (int group = 0; group < kWarpRows / kGroupRows; ++group) {
      follow_largest_values<kRopeSlab / 2 * kAtomBytes>(columns() + (first_row() / kGroupRows + group) * kGroupBytes,
                                                        largest);
    }
  }

  // A bit for each of the warp's rows whose sums are too small to hide the underflow of weights.
  [[nodiscard]] __device__ uint32_t rows_to_repair(const WorkItem& item, const Out& out) const {
    const auto four = ptx::load_shared<uint2>(ptx::shared_address(&shared_.largest_values[4 * half_]));
    const float2 largest = ptx::floats_from_f16x2(__vmaxu2(four.x, four.y));
    const float least = kHalfColumns * kNegligibleRatio * kTileTokens * kF16UnderflowError *
                        fmaxf(largest.x, largest.y) * static_cast<float>(item.end_tile - item.first_tile);
    float sizes[2] = {};
#pragma unroll
    for (int i = 0; i < kHalfColumns / 2; ++i) sizes[side_of(i)] += fabsf(out[i]);
    uint32_t rows = 0;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const bool faint = sum_over_lanes(sizes[side], 1, 4) < least;
      if (faint && row(side) < item.rows && metadata().factors[row(side)] > 0 && lane() % 4 == 0) {
        rows |= 1U << (row(side) - first_row());
      }
    }
    return __reduce_add_sync(kAllLanes, rows);
  }

  // The result passes through the last tile's stage, so that a warp writes whole lines.
  __device__ void finish(const QueuedItem& queued, const Out& out, uint32_t largest) const {
    const WorkItem& item = queued.item;
    const bool whole = uniform(item.whole()) != 0;
    float factors[2] = {metadata().factors[row(0)], metadata().factors[row(1)]};
    if (!whole) fit_to_fp16(queued, out, factors);
    if constexpr (kRepairs) {
      const uint32_t bits = __reduce_max_sync(kAllLanes, max(largest >> 16, largest & 0xffff));
      if (lane() == 0) shared_.largest_values[thread_number() / 32] = static_cast<uint16_t>(bits);
    }
    ptx::barrier_sync(kValueBarrier + half_, 128);  // no warp's product still reads these columns
    const uint32_t repairs = kRepairs ? rows_to_repair(item, out) : 0;
    if (whole && call_.problem.out_type == Scalar::kBf16) {
      put_in_stage<Element::kBf16>(out, factors);
    } else {
      put_in_stage<Element::kF16>(out, factors);
    }
    __syncwarp();
    write_rows(queued, whole);
    ptx::async_proxy_fence();
    LKV_KEEP_ROLLED
    for (int i = 0; repairs >> i != 0; ++i) {
      if ((repairs >> i & 1) != 0) recompute_row<T>(call_, queued, first_row() + i, half_ * kHalfPackets + lane());
    }
  }

  // Gives all packets of half a row the exponent of their largest value, and folds that into the row's factor.
  __device__ void fit_to_fp16(const QueuedItem& queued, const Out& out, float (&factors)[2]) const {
    float largest[2] = {0x1p-110F, 0x1p-110F};  // so that the factor of a row of zeros stays finite
#pragma unroll
    for (int i = 0; i < kHalfColumns / 2; ++i) largest[side_of(i)] = fmaxf(largest[side_of(i)], fabsf(out[i]));
    uint8_t* exponents = call_.partials + queued.slot * partial_layout().bytes() + partial_layout().exponents() +
                         (row(0) * partial_layout().row_packets + half_ * kHalfPackets + lane() % 4 * 8);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float top = max_over_lanes(largest[side], 1, 4) * fabsf(factors[side]);
      const uint32_t exponent = max(__float_as_uint(top) >> 23, 32U) - 14;
      factors[side] *= __uint_as_float((254 - exponent) << 23);
      const uint32_t four = exponent * 0x01010101U;
      *reinterpret_cast<uint2*>(exponents + 8 * side * partial_layout().row_packets) = {four, four};
    }
  }

  template <Element Type>
  __device__ void put_in_stage(const Out& out, const float (&factors)[2]) const {
    const uint32_t first = columns() + octet_offset(first_row() + lane() % 16, lane() / 16);
#pragma unroll
    for (int step = 0; step < kHalfColumns / 16; ++step) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int sum = 8 * step + 2 * i;
        pairs[i] = pair_from_floats<Type>(out[sum] * factors[i % 2], out[sum + 1] * factors[i % 2]);
      }
      ptx::stmatrix((first ^ step % 4 * 32) + step / 4 * kAtomBytes, pairs);
    }
  }

  // A lane finds where one of the warp's rows goes, and writes one packet of each.
  __device__ void write_rows(const QueuedItem& queued, bool whole) const {
    const WorkItem& item = queued.item;
    const uint32_t number = lane();
    const int mine = first_row() + number % kWarpRows;
    const uint8_t* target = whole ? QueryRow(call_, item.job, item.first_row + mine).in(call_.problem.out)
                                  : call_.partials + queued.slot * partial_layout().bytes() + mine * kLatent * 2;
    const int rows = item.rows - first_row();
    const uint32_t slab = columns() + first_row() / kGroupRows * kGroupBytes + number / 8 * kAtomBytes;
    uint4 packets[kWarpRows];
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i) packets[i] = ptx::load_shared<uint4>(slab + octet_offset(i, number % 8));
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i) {
      auto* to = bits_as<uint4*>(__shfl_sync(kAllLanes, bits_as<uint64_t>(target), i));
      if (i < rows) to[half_ * kHalfPackets + number] = packets[i];
    }
  }

  const Call& call_;
  Shared& shared_;
  Producer<T> producer_;
  int half_;
  PipelineState<kStages> stage_{-1};
};

}  // namespace lkv::cuda::wide
