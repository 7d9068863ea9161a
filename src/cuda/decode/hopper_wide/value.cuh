// The two value warpgroups: out[row, column] += weights . values. Each has half of the columns. Between their products
// they run the producer.
#pragma once

#include "cuda/decode/hopper_wide/producer.cuh"
#include "cuda/decode/hopper_wide/range_checks.cuh"
#include "cuda/decode/hopper_wide/small_weights.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace lkv::cuda::wide {

template <class T, class OwnProducer = Producer<T>>
class ValueConsumer {
 public:
  __device__ ValueConsumer(const Call& call, const auto& for_producer, Shared& shared, int warp)
      : call_(call), shared_(shared), producer_(call, for_producer, shared, warp), half_(warp / 4) {}

  __device__ void run() {
    // The producer runs two stages ahead, and a work item's first stage holds its queries. So the loop's first turns
    // only load: three for the block's first work item, and one for each later item.
    int idle_turns = kStages;
    for_each_work_item(shared_.work, [&](const QueuedItem& queued) {
      Out out = {};
      for (int tiles = uniform(queued.item.end_tile - queued.item.first_tile); tiles > 0;) {
        producer_.start_load();
        if (idle_turns > 0) {
          if (--idle_turns == 0) wait_for_weights();
        } else if (wait_for_weights(); !holds_residuals()) {
          rescale(out);
          // With a quantized cache these warps are the bottleneck, so they never yield to the scores.
          if (--tiles > 0 && !T::kQuantized) let_scores_go_first();
          if (const int least = least_kind(); least != kNormalWeight) {
            multiply_by_kind(least, out);
          } else {
            start_product(out);
          }
        }
        producer_.commit();
        ptx::wgmma_wait<0>();
        ptx::pin(out);
      }
      epilogue(queued, out);
      idle_turns = 1;
    });
  }

 private:
  static constexpr int kHalfColumns = kLatent / 2;
  static constexpr int kHalfPackets = kHalfColumns / kPacketColumns;
  using Out = float[kHalfColumns / 2];

  // A thread's accumulators belong to two rows, eight apart, which are called its sides here.
  __device__ static constexpr int side_of(int sum) { return sum / 2 % 2; }
  __device__ static int first_row() { return static_cast<int>(thread_number() / 32 % 4) * kWarpRows; }
  __device__ static int row(int side) { return first_row() + 8 * side + lane() / 4; }
  [[nodiscard]] __device__ StageTile stage() const { return shared_.stage(stage_.index); }
  [[nodiscard]] __device__ StageTile columns() const { return half_of(stage(), half_); }
  [[nodiscard]] __device__ const StageMetadata& metadata() const { return shared_.metadata[stage_.index]; }

  [[nodiscard]] __device__ bool holds_residuals() const {
    return T::kResiduals && uniform(static_cast<int>(metadata().residual)) != 0;
  }

  // Moves to the next stage, once the score warps are done with it.
  __device__ void wait_for_weights() {
    stage_.step();
    wait(shared_.scored[stage_.index], stage_.phase);
  }

  __device__ void rescale(Out& out) const {
    const float rescales[2] = {metadata().rescales[row(0)], metadata().rescales[row(1)]};
    if (__all_sync(kAllLanes, rescales[0] == 1 && rescales[1] == 1)) return;
#pragma unroll
    for (int i = 0; i < kHalfColumns / 2; ++i) out[i] *= rescales[side_of(i)];
  }

  // If the next tile has arrived, waits until its score product has been issued. This output product then runs during
  // that tile's softmax, when the tensor cores would be idle. The warpgroup decides as a whole, because a wgmma that
  // only some of its warps have issued may block the score product for which the others wait.
  __device__ void let_scores_go_first() const {
    PipelineState<kStages> next = stage_;
    next.step();
    const bool full = ptx::mbarrier_test(ptx::shared_address(&shared_.full[next.index]), next.phase);
    if (ptx::barrier_any(kValueBarrier + half_, 128, full)) wait(shared_.score_started[next.index], next.phase);
  }

  __device__ void start_product(Out& out) const {
    const KMajorOperand weights(stage().from(Slab{kWeightSlab}));
    const MnMajorOperand values(columns());
    ptx::pin(out);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kTileTokens / kStepColumns; ++step) {
      ptx::wgmma_shared<T::kOperand, ptx::Major::kK, ptx::Major::kMN>(out, weights.at(step), values.at(step), true);
    }
    ptx::wgmma_commit();
  }

  // Of the tile's weights.
  [[nodiscard]] __device__ int least_kind() const {
    if (kLeastKind<T> == kNormalWeight) return kNormalWeight;
    const int kinds = uniform(ptx::load_shared<int>(ptx::shared_address(metadata().least_kinds)));
    if (kLeastKind<T> == kTinyWeight && (kinds & kTinyWeight * 0x01010101) != 0) return kTinyWeight;
    return kinds != 0 ? kSmallWeight : kNormalWeight;
  }

  // A product for each kind of weights, which pass through registers to be told apart. Meanwhile the output has that
  // kind's factor.
  __device__ void multiply_by_kind(int least, Out& out) const {
    const MnMajorOperand values(columns());
    float factor = least == kTinyWeight ? -kRange * kRange : -kRange;
    LKV_KEEP_ROLLED
    for (int kind = least; kind >= kNormalWeight; --kind, factor = (kind == kNormalWeight ? -1 : 1) / kRange) {
#pragma unroll
      for (float& sum : out) sum *= factor;
      const Fragments fragments{stage().from(Slab{kWeightSlab}), Octet{first_row() + lane() % 16, lane() / 16}};
      uint32_t stored[4];
      ptx::ldmatrix(stored, fragments.at(0));
#pragma unroll
      for (int step = 0; step < kSlabSteps; ++step) {
        uint32_t weights[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) weights[i] = stored[i] & mask_of_kind<kLeastKind<T>>(stored[i], kind);
        ptx::pin(weights);
        ptx::pin(out);
        ptx::wgmma_fence();
        ptx::wgmma<T::kOperand, ptx::Major::kMN>(out, weights, values.at(step), true);
        ptx::wgmma_commit();
        if (step + 1 < kSlabSteps) ptx::ldmatrix(stored, fragments.at(step + 1));
        ptx::wgmma_wait<0>();
        ptx::pin(out);
      }
    }
  }

  // Normalizes and writes the output, or for split-KV the partial result. It passes through the last tile's stage, so
  // that a warp writes whole 128-byte lines to global memory.
  __device__ void epilogue(const QueuedItem& queued, const Out& out) const {
    const WorkItem& item = queued.item;
    const bool whole = uniform(item.whole()) != 0;
    float factors[2] = {metadata().factors[row(0)], metadata().factors[row(1)]};
    if (!whole) fit_to_fp16(queued, out, factors);
    // The result overwrites these columns, so every warp's product must have finished reading them.
    ptx::barrier_sync(kValueBarrier + half_, 128);
    if constexpr (T::kChecksRange) check_range(item, out);
    if (whole && call_.problem.out_type == Scalar::kBf16) {
      put_in_stage<Element::kBf16>(out, factors);
    } else {
      put_in_stage<Element::kF16>(out, factors);
    }
    __syncwarp();
    write_rows(queued, whole);
    ptx::async_proxy_fence();
  }

  // Each lane takes one of its quad's two rows.
  __device__ void check_range(const WorkItem& item, const Out& out) const {
    float squares[2] = {};
#pragma unroll
    for (int i = 0; i < kHalfColumns / 2; ++i) squares[side_of(i)] += out[i] * out[i];
    for (float& sum : squares) sum = sum_over_lanes(sum, 1, 4);
    const int side = lane() % 2;
    const float mean_square = (side == 0 ? squares[0] : squares[1]) / kHalfColumns;
    const float largest_value = max_over_warp(metadata().largest_values[lane() % kGroups]);
    const int tokens = (item.end_tile - item.first_tile) * kTileTokens;
    const bool fails =
        row(side) < item.rows && !is_result_in_range(mean_square, metadata().factors[row(side)], tokens, largest_value);
    if (__any_sync(kAllLanes, fails) && ptx::elect()) ask_for_redo(call_);
  }

  // A partial result is fp16 with an exponent for each packet. This gives all packets of half a row the exponent of
  // their largest value, and folds its inverse into the row's factor.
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
    const Fragments fragments{columns(), Octet{first_row() + lane() % 16, lane() / 16}};
#pragma unroll
    for (int step = 0; step < kHalfColumns / kStepColumns; ++step) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int sum = 8 * step + 2 * i;
        pairs[i] = pair_from_floats<Type>(out[sum] * factors[i % 2], out[sum + 1] * factors[i % 2]);
      }
      ptx::stmatrix(fragments.at(step), pairs);
    }
  }

  // Each lane computes the global address of one of the warp's 16 rows. The warp then writes them row by row, with
  // one packet from each lane.
  __device__ void write_rows(const QueuedItem& queued, bool whole) const {
    const WorkItem& item = queued.item;
    const uint32_t number = lane();
    const int mine = first_row() + number % kWarpRows;
    const uint8_t* target = whole ? QueryRow(call_, item.job, item.first_row + mine).in(call_.problem.out)
                                  : call_.partials + queued.slot * partial_layout().bytes() + mine * kLatent * 2;
    const int rows = item.rows - first_row();
    const StageTile slab = columns().from(Group{first_row() / kGroupRows}).from(Slab{static_cast<int>(number / 8)});
    uint4 packets[kWarpRows];
#pragma unroll
    for (uint32_t i = 0; i < kWarpRows; ++i) packets[i] = slab.load<uint4>(Octet{i, number % 8});
#pragma unroll
    for (int i = 0; i < kWarpRows; ++i) {
      auto* to = bits_as<uint4*>(__shfl_sync(kAllLanes, bits_as<uint64_t>(target), i));
      if (i < rows) to[half_ * kHalfPackets + number] = packets[i];
    }
  }

  const Call& call_;
  Shared& shared_;
  OwnProducer producer_;
  int half_;
  PipelineState<kStages> stage_{-1};
};

}  // namespace lkv::cuda::wide
