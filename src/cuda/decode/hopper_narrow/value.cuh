// The value warps: out[row, column] += weights . tile. A warp owns 64 columns.
#pragma once

#include "cuda/decode/hopper_narrow/layout.cuh"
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
    // Neighbouring lanes are to end up with neighbouring packets, so that they write whole sectors.
    const int packet = 8 * warp + (quad & 4) + quad % 2 * 2 + quad / 2 % 2;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = token_of_quad(copy, 2 * quad_lane() + i);
      const int bytes = (warp / 2 * 4 + lane / 8) * kGroupThreads + place_of_bytes(0, lane % 8, warp % 2 * 2 + i);
      codes_[i] =
          pinned(T::kExpands ? 16 * bytes : copy.latent_offset(row) + packet * Latent::kBits + (swaps() ? 8 : 0));
    }
    if (T::kTensorScale) scale_ = call.problem.cache.tensor_scale.get();
    weights_ = pinned(16 * lane);
    place_ = pinned(4 * place_of_row(followed_row(lane)));
  }

  __device__ void run() {
    for_each_work_item(shared_.work, [&](const QueuedItem& queued) {
      const int end = uniform(queued.item.end_tile);
      Output output;
      for (int left = end - uniform(queued.item.first_tile); left > 0; --left) {
        add_tile(queued.item, left <= T::kScoreGroups, output);
      }
      finish(queued, output);
    });
  }

 private:
  using Latent = typename T::Latent;
  using Handoff = typename T::Handoff;
  static constexpr int kRowBlocks = T::kRows / 16;
  static constexpr bool kFetchesAhead = T::kRows == 16;  // it takes registers
  static constexpr int kOwnRows = T::kRows / 8;          // a thread's: its quad's number, and every eighth from there

  static constexpr uint32_t kOverflows = kOverflow * 0x01010101U;  // of a handoff's losses, read as one word
  static constexpr uint32_t kLosses = kOverflows | kUnderflow * 0x01010101U;

  // Each lane of a quad follows the softmax of one of its rows.
  struct Output {
    float sums[kRowBlocks][8][4] = {};  // [16 rows][product of 8 columns][as it leaves them]
    float row_max = NAN;                // nothing lies above it, so the first tile shrinks nothing
    float total = 0;
    uint32_t watched_losses = kLosses;  // only overflows, once the sums are known to dwarf what underflows can lose
  };

  // The operands of one step of 16 tokens. A lane has eight columns of four tokens.
  struct Fetched {
    uint32_t weights[kRowBlocks][4];
    uint32_t words[4][T::kStaggers ? 2 : 1][2];
    uint32_t bytes[2][4];  // instead, where the score warps expanded the codes
    uint32_t ratios[2];
  };

  __device__ static bool swaps() { return T::kStaggers && lane_index() % 2 != 0; }

  __device__ static int followed_row(int lane) { return lane % kOwnRows * 8 + lane / 4; }

  // What the quad's lane that follows own row r has.
  template <class Value>
  __device__ static Value of_row(Value value, int r) {
    return __shfl_sync(kAllLanes, value, r, 4);
  }

  __device__ void add_tile(const WorkItem& item, bool has_totals, Output& output) {
    const Handoff& handoff = shared_.handoffs[handoff_.index];
    wait(shared_.weighed[handoff_.index], handoff_.phase);
    const auto row_max = ptx::load_shared<float>(ptx::shared_address(handoff.row_maxes) + place_);
    const uint32_t losses = kFetchesAhead ? load_losses(handoff) : 0;
    Fetched fetched[kGroupWarps];
    if (kFetchesAhead) fetch(handoff, handoff.weights, 0, fetched[0]);
    bool lossy = false;
    if (__any_sync(kAllLanes, (row_max > output.row_max) | ((losses & output.watched_losses) != 0))) {
      if (__any_sync(kAllLanes, row_max > output.row_max)) rescale(ptx::ex2(output.row_max - row_max), output);
      lossy = kFetchesAhead && is_lossy(losses, output);
    }
    output.row_max = row_max;
    if (has_totals) {
      const auto totals = ptx::load_shared<float4>(ptx::shared_address(handoff.totals) + kGroupWarps * place_);
      output.total += (totals.x + totals.y) + (totals.z + totals.w);
    }
    if constexpr (kFetchesAhead) {
#pragma unroll
      for (int step = 1; step < kGroupWarps; ++step) {
        fetch(handoff, handoff.weights, step, fetched[step]);
        multiply(fetched[step - 1], output);
      }
      if (!lossy) signal(shared_.used[handoff_.index]);
      multiply(fetched[kGroupWarps - 1], output);
    } else {
      LKV_KEEP_ROLLED
      for (int step = 0; step < kGroupWarps; ++step) {
        fetch(handoff, handoff.weights, step, fetched[0]);
        multiply(fetched[0], output);
      }
      lossy = is_lossy(load_losses(handoff), output);
      if (!lossy) signal(shared_.used[handoff_.index]);
    }
    if constexpr (T::kResiduals) {
      if (lossy) {
        add_residuals(item, handoff, output);
        signal(shared_.used[handoff_.index]);
      }
    }
    stage_.step();
    handoff_.step();
  }

  __device__ static uint32_t load_losses(const Handoff& handoff) {
    return T::kResiduals ? ptx::load_shared<uint32_t>(ptx::shared_address(handoff.losses)) : 0;
  }

  __device__ static bool is_lossy(uint32_t losses, const Output& output) {
    return T::kResiduals && __any_sync(kAllLanes, (losses & output.watched_losses) != 0);
  }

  __device__ void add_residuals(const WorkItem& item, const Handoff& handoff, Output& output) const {
    const bool ample = is_ample(item, output);
    if (T::kRows == 16 && ample) output.watched_losses = kOverflows;  // with more rows, no register is left for it
    LKV_KEEP_ROLLED
    for (int step = 0; step < kGroupWarps; ++step) {
      const int loss = uniform(handoff.losses[step]);
      if (loss != kOverflow && (loss != kUnderflow || ample)) continue;
      Fetched fetched;
      fetch(handoff, handoff.residuals, step, fetched);
      multiply<true>(fetched, output);
    }
  }

  // Whether the error would be negligible even if all of the work item's weights underflowed, beside the largest
  // operands.
  __device__ static bool is_ample(const WorkItem& item, const Output& output) {
    constexpr float kLargestOperand = Latent::kLargest * (T::kFloatScales ? FloatScales::kLargestRatio : 1);
    constexpr float kLeastMeanATile = kNegligibleRatio * kTileTokens * kF16UnderflowError * kLargestOperand;
    constexpr int kLaneColumns = 2 * kPacketColumns;
    const float least = kLaneColumns * kLeastMeanATile * static_cast<float>(item.end_tile - item.first_tile);
    bool ample = true;
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      float size = 0;
#pragma unroll
      for (const auto& sums : output.sums[r / 2]) size += fabsf(sums[r % 2 * 2]) + fabsf(sums[r % 2 * 2 + 1]);
      ample &= !(size < least);  // a row of NaN needs no residuals
    }
    return __all_sync(kAllLanes, ample);
  }

  __device__ static void rescale(float factor, Output& output) {
    output.watched_losses = kLosses;
    output.total *= factor;
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      const float theirs = of_row(factor, r);
#pragma unroll
      for (auto& sums : output.sums[r / 2]) sums[r % 2 * 2] *= theirs, sums[r % 2 * 2 + 1] *= theirs;
    }
  }

  __device__ void fetch(const Handoff& handoff, const decltype(Handoff::weights)& weights, int step,
                        Fetched& fetched) const {
    if constexpr (T::kExpands) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        ptx::ldmatrix_transposed(fetched.bytes[i], ptx::shared_address(&handoff.bytes[0][0][0][32 * step]) + codes_[i]);
      }
    } else {
      const uint32_t rows = ptx::shared_address(shared_.rows);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t offset = rows + (stage_.row(kWarpTokens * step) + i / 2 * 8) * copy_.latent_stride;
        load_words(fetched.words[i][0], offset + codes_[i % 2]);
        if constexpr (T::kStaggers) load_words(fetched.words[i][1], offset + (codes_[i % 2] ^ 8));
      }
    }
#pragma unroll
    for (int i = 0; i < kRowBlocks; ++i) {
      ptx::ldmatrix(fetched.weights[i], ptx::shared_address(weights[step][i]) + weights_);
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
    } else {
      uint32_t octets[2][Latent::kBits / 4];
#pragma unroll
      for (int i = 0; i < Latent::kBits / 2; ++i) {
        const auto& loads = fetched.words[2 * late + i % 2];
        octets[i % 2][i / 2] = swaps() ? loads[i / 4 ^ int{T::kStaggers}][i / 2 % 2] : loads[i / 4][i / 2 % 2];
      }
      const uint2 pairs = Latent::pairs_across_tokens(octets[0], octets[1], m);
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

  // Calls write(own row, the packet's number in it, packet) for each of the thread's.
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
      write(r, 8 * warp_ + (T::kExpands ? 4 * which + (lane & 3) : 2 * (lane & 2) + 2 * which + (lane & 1)), packet);
      if (kRowBlocks > 1 && which == 1) __syncwarp();  // bounds how many packets the compiler keeps in registers
    }
  }

  __device__ void finish(const QueuedItem& queued, const Output& output) const {
    constexpr PartialLayout kPartial = T::kPartial;
    const Problem& problem = call_.problem;
    const WorkItem& item = queued.item;
    const auto lane = static_cast<int>(pinned(lane_index()) % 32);
    const int rows = item.rows;
    const int followed = followed_row(lane);
    const QueryRow query(call_, item.job, item.first_row + min(followed, rows - 1));
    const RowTotal total(problem, item, query.head, output.row_max, output.total);
    const bool writes_total = warp_ == 0 && lane % 4 < kOwnRows;
    float factors[kOwnRows];
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) factors[r] = of_row(total.normalizer * scale_, r);

    if (uniform(static_cast<int>(item.whole())) != 0) {
      const int64_t offset = query.in(problem.out) - problem.out.base;
      uint8_t* outs[kOwnRows];
#pragma unroll
      for (int r = 0; r < kOwnRows; ++r) outs[r] = problem.out.base + of_row(offset, r);
      for_each_packet(output, lane, [&](int r, int number, const Columns& packet) {
        if (8 * r + lane / 4 < rows) gpu::write_output<Warp>(problem.out_type, outs[r], number, packet, factors[r]);
      });
      if (writes_total && followed < rows) write_lse(problem, query, total.log_sum * kLn2);
    } else {
      uint8_t* slot = call_.partials + queued.slot * kPartial.bytes();
      for_each_packet(output, lane, [&](int r, int number, const Columns& packet) {
        gpu::write_partial<Warp>(slot, kPartial, (8 * r + lane / 4) * kPartial.row_packets + number, packet,
                                 factors[r]);
      });
      if (writes_total) reinterpret_cast<float*>(slot + kPartial.log_sums())[followed] = total.log_sum;
    }
  }

  const Call& call_;
  const RowCopy& copy_;
  typename T::Shared& shared_;
  int warp_;
  uint32_t codes_[2];  // the offsets of the thread's first loads
  uint32_t weights_;
  uint32_t place_;
  float scale_ = 1;
  StageCursor<T> stage_;
  PipelineState<T::kHandoffs> handoff_;
};

}  // namespace lkv::cuda::narrow
