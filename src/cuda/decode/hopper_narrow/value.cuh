// The value consumers (P V): out[row, column] += weights . tile, and then the epilogue. A warp owns 64 columns.
#pragma once

#include "cuda/decode/hopper_narrow/tiles.cuh"
#include "cuda/decode/residual.cuh"
#include "cuda/ptx/matrix.cuh"

namespace lkv::cuda::narrow {

template <class T>
class ValueConsumer {
 public:
  __device__ ValueConsumer(const Call& call, const RowCopy& copy, typename T::Shared& shared, int warp)
      : call_(call), copy_(copy), shared_(shared), warp_(warp), stage_(copy, 0) {
    const int lane = lane_index();
    const int quad = quad_index();
    // Columns are assigned so that neighbouring lanes hold neighbouring packets in the epilogue, and write whole
    // sectors.
    [[maybe_unused]] const int packet = 8 * warp + (quad & 4) + quad % 2 * 2 + quad / 2 % 2;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (T::kExpands) {
        codes_[i] = CodesPlace::of({}, warp / 2, lane / 8, ExpandedBytes::slot(0, lane % 8, warp % 2 * 2 + i));
      } else if constexpr (T::kSwizzled) {
        codes_[i] = CodesPlace::of({}, lane % 16, warp, lane / 16);
      } else {
        const int row = token_of_quad(copy, 2 * quad_lane() + i);
        codes_[i] = CodesPlace::of({&copy}, row, packet * Latent::kBits);
      }
    }
    if (T::kTensorScale && kFetchesAhead) scale_ = call.problem.cache.tensor_scale.get();
    weights_ = PinnedPlace<FragmentRows>::of({}, lane);
    row_ = PinnedRow(tracked_row(lane));
  }

  __device__ void run() {
    for_each_work_item(shared_.work, [&](const QueuedItem& queued) {
      const int end = uniform(queued.item.end_tile);
      Output output;
      int left = end - uniform(queued.item.first_tile);
      while (add_usual_tiles(queued.item, left, output)) add_lossy_tile(queued.item, left, output);
      epilogue(queued, output);
    });
  }

 private:
  using Latent = typename T::Latent;
  using Handoff = typename T::Handoff;
  using Fragments = decltype(Handoff::weights);
  using CodesPlace = PinnedPlace<
      std::conditional_t<T::kExpands, ExpandedBytes, std::conditional_t<T::kSwizzled, SwizzledRows<T>, LatentRows>>>;
  static constexpr int kRowBlocks = T::kRows / 16;
  static constexpr bool kFetchesAhead = T::kRows == 16;  // 32 rows leave no registers for prefetching
  static constexpr int kOwnRows = T::kRows / 8;          // a thread has row quad_index(), and every eighth after it

  // Checks on demand start only with a work item's first tile, or with one that raises a row max. Until then, no other
  // tile's losses need be read.
  static constexpr bool kSkipsLosses = T::kChecksOnDemand && kFetchesAhead;
  static constexpr uint32_t kOverflows = kOverflow * 0x01010101U;  // of a handoff's losses, read as one word
  static constexpr uint32_t kLosses = kOverflows | kUnderflow * 0x01010101U;

  // A thread's accumulators. Each lane of a quad tracks the row max and the total of just one of the quad's rows.
  struct Output {
    float sums[kRowBlocks][8][4] = {};  // [16 rows][product of 8 columns][mma fragment]
    float row_max = NAN;                // comparisons with NaN fail, so the first tile skips the rescale
    float total = 0;
    uint32_t relevant_losses = kLosses;  // narrowed to overflows once underflows are known to be negligible
    bool expects_losses = true;          // with kSkipsLosses: whether the score warps may be checking
  };

  // The operands of one step of 16 tokens. A lane has eight columns of four tokens.
  struct Fetched {
    uint32_t weights[kRowBlocks][4];
    uint32_t words[4][2];
    uint32_t bytes[2][4];     // instead, where the score warps expanded the codes
    uint32_t operands[4][4];  // instead, from swizzled rows: four times 16 columns
    uint32_t ratios[2];
  };

  __device__ static int tracked_row(int lane) { return lane % kOwnRows * 8 + lane / 4; }

  // `value` from the lane of this quad that tracks the thread's row r.
  template <class Value>
  __device__ static Value of_row(Value value, int r) {
    return __shfl_sync(kAllLanes, value, r, 4);
  }

  // The main loop, which counts down the tiles that are `left`. Returns whether it stopped before a lossy tile.
  __device__ bool add_usual_tiles(const WorkItem& item, int& left, Output& output) {
    for (; left > 0; next_tile(left)) {
      const Handoff& handoff = shared_.handoffs[handoff_.index];
      wait(shared_.handoff_full[handoff_.index], handoff_.phase);
      const auto row_max = row_.load<float>(handoff.row_maxes);
      uint32_t losses = kFetchesAhead && !kSkipsLosses ? load_losses(handoff) : 0;
      Fetched fetched[kGroupWarps];
      if (kFetchesAhead) fetch(handoff, handoff.weights, 0, fetched[0]);
      const bool may_be_lossy = kSkipsLosses ? output.expects_losses : (losses & output.relevant_losses) != 0;
      if (__any_sync(kAllLanes, (row_max > output.row_max) | may_be_lossy)) {
        if (__any_sync(kAllLanes, row_max > output.row_max)) rescale(ptx::ex2(output.row_max - row_max), output);
        output.row_max = row_max;
        if constexpr (kSkipsLosses) {
          losses = load_losses(handoff);
          output.expects_losses = losses != kUnchecked;
        }
        if (kFetchesAhead && is_lossy(losses, output)) return true;
      }
      if (!kSkipsLosses) output.row_max = row_max;
      add_totals(handoff, left, output);
      if constexpr (kFetchesAhead) {
#pragma unroll
        for (int step = 1; step < kGroupWarps; ++step) {
          fetch(handoff, handoff.weights, step, fetched[step]);
          multiply(fetched[step - 1], output);
        }
        signal(shared_.handoff_empty[handoff_.index]);
        multiply(fetched[kGroupWarps - 1], output);
      } else if (T::kExpands && !is_lossy(load_losses(handoff), output)) {
        // The score warps are waiting for this handoff, so it is released before its last product.
#pragma unroll
        for (int step = 0; step < kGroupWarps; ++step) {
          fetch(handoff, handoff.weights, step, fetched[step]);
          if (step == kGroupWarps - 1) signal(shared_.handoff_empty[handoff_.index]);
          multiply(fetched[step], output);
        }
      } else {
        add_step_by_step(item, handoff, output);
      }
    }
    return false;
  }

  __device__ void add_lossy_tile(const WorkItem& item, int& left, Output& output) {
    const Handoff& handoff = shared_.handoffs[handoff_.index];
    add_totals(handoff, left, output);
    add_step_by_step(item, handoff, output);
    next_tile(left);
  }

  __device__ void next_tile(int& left) {
    stage_.step();
    handoff_.step();
    --left;
  }

  // Each score warpgroup hands over its totals with its last tile.
  __device__ void add_totals(const Handoff& handoff, int left, Output& output) const {
    if (left > T::kScoreGroups) return;
    const auto totals = row_.load<float4>(handoff.totals);
    output.total += (totals.x + totals.y) + (totals.z + totals.w);
  }

  __device__ void add_step_by_step(const WorkItem& item, const Handoff& handoff, Output& output) const {
    LKV_KEEP_ROLLED
    for (int step = 0; step < kGroupWarps; ++step) {
      Fetched fetched;
      fetch(handoff, handoff.weights, step, fetched);
      multiply(fetched, output);
    }
    if constexpr (T::kResiduals) {
      if (kFetchesAhead || is_lossy(load_losses(handoff), output)) add_residuals(item, handoff, output);
    }
    signal(shared_.handoff_empty[handoff_.index]);
  }

  __device__ static uint32_t load_losses(const Handoff& handoff) {
    return T::kResiduals ? ptx::load_shared<uint32_t>(ptx::shared_address(handoff.losses)) : 0;
  }

  __device__ static bool is_lossy(uint32_t losses, const Output& output) {
    return T::kResiduals && __any_sync(kAllLanes, (losses & output.relevant_losses) != 0);
  }

  __device__ void add_residuals(const WorkItem& item, const Handoff& handoff, Output& output) const {
    const bool negligible = underflow_is_negligible(item, output);
    if (T::kRows == 16 && negligible)
      output.relevant_losses = kOverflows;  // with more rows, no register is left for it
    LKV_KEEP_ROLLED
    for (int step = 0; step < kGroupWarps; ++step) {
      const int loss = uniform(handoff.losses[step]);
      if (loss != kOverflow && (loss != kUnderflow || negligible)) continue;
      Fetched fetched;
      fetch(handoff, handoff.residuals, step, fetched);
      multiply<true>(fetched, output);
    }
  }

  // Whether the sums are so large that the error would be negligible even if every weight of the work item underflowed,
  // and each was multiplied with the largest possible operand.
  __device__ static bool underflow_is_negligible(const WorkItem& item, const Output& output) {
    constexpr float kLargestOperand = Latent::kLargest * (T::kFloatScales ? FloatScales::kLargestRatio : 1);
    constexpr float kLeastMeanATile = kNegligibleRatio * kTileTokens * kF16UnderflowError * kLargestOperand;
    constexpr int kLaneColumns = 2 * kPacketColumns;
    const float least = kLaneColumns * kLeastMeanATile * static_cast<float>(item.end_tile - item.first_tile);
    bool negligible = true;
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      float size = 0;
#pragma unroll
      for (const auto& sums : output.sums[r / 2]) size += fabsf(sums[r % 2 * 2]) + fabsf(sums[r % 2 * 2 + 1]);
      negligible &= !(size < least);  // a row of NaN needs no residuals
    }
    return __all_sync(kAllLanes, negligible);
  }

  __device__ static void rescale(float factor, Output& output) {
    output.relevant_losses = kLosses;
    output.total *= factor;
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      const float theirs = of_row(factor, r);
#pragma unroll
      for (auto& sums : output.sums[r / 2]) sums[r % 2 * 2] *= theirs, sums[r % 2 * 2 + 1] *= theirs;
    }
  }

  __device__ void fetch(const Handoff& handoff, const Fragments& weights, int step, Fetched& fetched) const {
    if constexpr (T::kExpands) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        ptx::ldmatrix_transposed(fetched.bytes[i], codes_[i].after(&handoff.bytes[0][0][0][ExpandedBytes::slot(step)]));
      }
    } else if constexpr (T::kSwizzled) {
      const uint32_t first =
          codes_[0].in(SharedTile<SwizzledRows<T>>(shared_.rows).from(stage_.row(kWarpTokens * step)));
#pragma unroll
      for (int m = 0; m < 4; ++m) ptx::ldmatrix_transposed(fetched.operands[m], SwizzledRows<T>::at_step(first, m));
    } else {
      const auto rows = latent_rows(shared_, copy_);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const SharedTile<LatentRows> row = rows.from(EvenRow{stage_.row(kWarpTokens * step) + i / 2 * 8});
        load_words(fetched.words[i], codes_[i % 2].in(row));
      }
    }
#pragma unroll
    for (int i = 0; i < kRowBlocks; ++i) {
      ptx::ldmatrix(fetched.weights[i], weights_.after(weights[step][i]));
    }
    if constexpr (T::kFloatScales) {
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        fetched.ratios[t] = ptx::load_shared<uint32_t>(
            ptx::shared_address(&handoff.ratios[warp_ / 2][16 * step + 8 * t + 2 * quad_lane()]));
      }
    }
  }

  // Columns 2 m and 2 m + 1 of the lane's first two tokens, or of its last two.
  __device__ static uint2 widen(const Fetched& fetched, int m, int late) {
    if constexpr (T::kExpands) {
      const uint32_t bytes = fetched.bytes[m / 2][m % 2 * 2 + late];
      return {Latent::even_bytes(bytes), Latent::odd_bytes(bytes)};
    } else if constexpr (T::kSwizzled) {
      return {fetched.operands[m][late], fetched.operands[m][2 + late]};
    } else {
      const uint2 pairs = Latent::pairs_across_tokens(fetched.words[2 * late], fetched.words[2 * late + 1], m);
      if (!T::kFloatScales) return pairs;
      return {ptx::mul_f16x2(pairs.x, fetched.ratios[late]), ptx::mul_f16x2(pairs.y, fetched.ratios[late])};
    }
  }

  template <bool Residuals = false>
  __device__ static void multiply(const Fetched& fetched, Output& output) {
    const auto add = [](float (&sums)[4], const uint32_t (&weights)[4], const uint32_t (&values)[2]) {
      if constexpr (Residuals) {
        add_residual_product(sums, weights, values);
      } else {
        ptx::mma<Latent::kOperand>(sums, weights, values);
      }
    };
#pragma unroll
    for (int m = 0; m < 4; ++m) {
      const uint2 early = widen(fetched, m, 0);
      const uint2 late = widen(fetched, m, 1);
#pragma unroll
      for (int i = 0; i < kRowBlocks; ++i) {
        add(output.sums[i][2 * m], fetched.weights[i], {early.x, late.x});
        add(output.sums[i][2 * m + 1], fetched.weights[i], {early.y, late.y});
      }
    }
  }

  // With swizzled rows, a product is one packet, of which each lane of a quad has two columns. The quad transposes four
  // products, so that each lane has a whole one.
  __device__ static void gather_packet(const float (&sums)[8][4], int r, int which, int lane, Columns& packet) {
#pragma unroll
    for (int i = 0; i < kPacketColumns; ++i) packet[i] = sums[4 * which + i / 2][r % 2 * 2 + i % 2];
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2) {
      const bool is_upper = (lane & bit) != 0;
#pragma unroll
      for (int i = 0; i < kPacketColumns; ++i) {
        if ((i & 2 * bit) != 0) continue;
        const float received = Warp::shuffle_xor(is_upper ? packet[i] : packet[i + 2 * bit], bit);
        packet[i] = is_upper ? received : packet[i];
        packet[i + 2 * bit] = is_upper ? packet[i + 2 * bit] : received;
      }
    }
  }

  // Calls write(r, the packet's number in its row, packet) for each packet of the thread's rows r.
  template <class Write>
  __device__ void for_each_packet(const Output& output, int lane, Write write) const {
#pragma unroll
    for (int n = 0; n < 2 * kOwnRows; ++n) {
      const int r = n / 2;
      const int which = n % 2;
      const auto& sums = output.sums[r / 2];
      Columns packet;
#pragma unroll
      for (int i = 0; i < kPacketColumns; ++i) {
        packet[i] =
            T::kExpands ? sums[4 * which + i / 4 * 2 + i % 2][r % 2 * 2 + i / 2 % 2] : sums[i][r % 2 * 2 + which];
      }
      if constexpr (T::kSwizzled) gather_packet(sums, r, which, lane, packet);
      write(
          r,
          8 * warp_ + (T::kExpands || T::kSwizzled ? 4 * which + (lane & 3) : 2 * (lane & 2) + 2 * which + (lane & 1)),
          packet);
      if (kRowBlocks > 1 && which == 1) __syncwarp();  // bounds how many packets the compiler keeps in registers
    }
  }

  // Normalizes the sums. A work item that covers its whole request writes the output, and any other a split-KV partial
  // result.
  __device__ void epilogue(const QueuedItem& queued, const Output& output) const {
    constexpr PartialLayout kPartial = T::kPartial;
    const Problem& problem = call_.problem;
    const WorkItem& item = queued.item;
    const auto lane = static_cast<int>(pinned(lane_index()) % 32);
    const int rows = item.rows;
    const int tracked = tracked_row(lane);
    const QueryRow query(call_, item.job, item.first_row + min(tracked, rows - 1));
    const RowTotal total(problem, item, query.head, output.row_max, output.total);
    const bool writes_total = warp_ == 0 && lane % 4 < kOwnRows;
    const float scale = T::kTensorScale && !kFetchesAhead ? problem.cache.tensor_scale.get() : scale_;
    float factors[kOwnRows];
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) factors[r] = of_row(total.normalizer * scale, r);

    if (uniform(static_cast<int>(item.whole())) != 0) {
      const int64_t offset = query.in(problem.out) - problem.out.base;
      uint8_t* outs[kOwnRows];
#pragma unroll
      for (int r = 0; r < kOwnRows; ++r) outs[r] = problem.out.base + of_row(offset, r);
      for_each_packet(output, lane, [&](int r, int number, const Columns& packet) {
        if (8 * r + lane / 4 < rows) gpu::write_output<Warp>(problem.out_type, outs[r], number, packet, factors[r]);
      });
      if (writes_total && tracked < rows) write_lse(problem, query, total.log_sum * kLn2);
    } else {
      uint8_t* slot = call_.partials + queued.slot * kPartial.bytes();
      for_each_packet(output, lane, [&](int r, int number, const Columns& packet) {
        gpu::write_partial<Warp>(slot, kPartial, (8 * r + lane / 4) * kPartial.row_packets + number, packet,
                                 factors[r]);
      });
      if (writes_total) reinterpret_cast<float*>(slot + kPartial.log_sums())[tracked] = total.log_sum;
    }
  }

  const Call& call_;
  const RowCopy& copy_;
  typename T::Shared& shared_;
  int warp_;
  CodesPlace codes_[2];
  PinnedPlace<FragmentRows> weights_;
  PinnedRow row_;    // the one whose softmax this lane tracks
  float scale_ = 1;  // read ahead, if there is a register for it
  StageCursor<T> stage_;
  PipelineState<T::kHandoffs> handoff_;
};

}  // namespace lkv::cuda::narrow
