// The value warps: the running softmax, and out[column, row] += tile^T . weights. A warp owns 64 columns.
#pragma once

#include "cuda/decode/hopper_narrow/layout.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace lkv::cuda::narrow {

// One thread's part in one row's softmax: a few slots of every tile.
template <class T>
class RowSoftmax {
 public:
  static constexpr int kLanes = kRoleThreads / T::kRows;
  static constexpr int kSlots = kTileTokens / kLanes;

  __device__ static int row() { return static_cast<int>(threadIdx.x) % kRoleThreads / kLanes; }
  __device__ static bool leads() { return lane_index() % kLanes == 0; }

  __device__ explicit RowSoftmax(int seen)
      : seen_(seen), first_masked_tile_(__reduce_min_sync(kAllLanes, seen) / kTileTokens) {}

  // Turns a tile's scores into weights. Returns the factor by which the row's earlier output shrinks.
  __device__ float weigh(const typename T::Scored& scored, const typename T::Stage& stage, int tile, uint8_t* weights) {
    const int first_slot = lane_index() % kLanes * kSlots;
    float scores[kSlots];
    float lifts[kSlots] = {};
    combine(scored.scores[0][row()] + first_slot, scored.scores[1][row()] + first_slot, scores,
            [](float a, float b) { return a + b; });
    if constexpr (T::kExpands) {
      combine(stage.notes.lift + first_slot, stage.notes.lift + first_slot, lifts, [](float a, float) { return a; });
    } else if constexpr (T::kQuantized) {
      combine(scored.lifts[0] + first_slot, scored.lifts[1] + first_slot, lifts,
              [](float a, float b) { return fmaxf(a, b); });
    }
#pragma unroll
    for (int i = 0; i < kSlots && T::kQuantized; ++i) scores[i] += lifts[i];
    if (tile >= first_masked_tile_) {
      const int left = seen_ - tile * kTileTokens - T::token_in_slot(first_slot);
#pragma unroll
      for (int i = 0; i < kSlots; ++i) scores[i] += T::token_in_slot(i) < left ? 0 : -INFINITY;
    }
    const float shrink = follow(scores);

    struct alignas(2 * kSlots) Pairs {
      uint32_t of[kSlots / 2];
    } pairs;
#pragma unroll
    for (int i = 0; i < kSlots; i += 2) {
      const float2 x = {scores[i] - reference_, scores[i + 1] - reference_};
      const float2 weight = {ptx::ex2(x.x), ptx::ex2(x.y)};
      pairs.of[i / 2] = pair_from_floats<kOperand>(weight.x, weight.y);
      sum_ += T::kQuantized ? ptx::ex2(x.x - lifts[i]) + ptx::ex2(x.y - lifts[i + 1]) : weight.x + weight.y;
    }
    *reinterpret_cast<Pairs*>(weights + slab_offset(row(), 2 * first_slot)) = pairs;
    return shrink;
  }

  [[nodiscard]] __device__ RowTotal total(const Problem& problem, const Piece& piece, int head) const {
    return {problem, piece, head, reference_, sum_over_lanes(sum_, 1, kLanes)};
  }

 private:
  static constexpr Element kOperand = T::Latent::kOperand;
  // In powers of two. fp16 weights sit near the top of their range, and may grow some more before the output has to be
  // rescaled. bf16 has range to spare but few bits, so its heaviest weight is exactly 1.
  static constexpr float kHeaviest = kOperand == Element::kF16 ? 10 : 0;
  static constexpr float kCeiling = kOperand == Element::kF16 ? 15 : 0;

  template <class Combine>
  __device__ static void combine(const float* first, const float* second, float (&result)[kSlots], Combine both) {
#pragma unroll
    for (int i = 0; i < kSlots; i += 4) {
      const float4 a = *reinterpret_cast<const float4*>(first + i);
      const float4 b = *reinterpret_cast<const float4*>(second + i);
      result[i] = both(a.x, b.x), result[i + 1] = both(a.y, b.y);
      result[i + 2] = both(a.z, b.z), result[i + 3] = both(a.w, b.w);
    }
  }

  // Raises the reference where a weight would pass the ceiling.
  __device__ float follow(const float (&scores)[kSlots]) {
    float peak = scores[0];
#pragma unroll
    for (int i = 1; i < kSlots; ++i) peak = fmaxf(peak, scores[i]);
    if (!__any_sync(kAllLanes, peak - reference_ > kCeiling)) return 1;
    const float before = reference_;
    reference_ = fmaxf(reference_, __fadd_ru(max_over_lanes(peak, 1, kLanes), -kHeaviest));
    const float shrink = ptx::ex2(before - reference_);
    sum_ *= shrink;
    return before == kNoScore ? 1 : shrink;  // there is no output yet
  }

  int seen_;
  int first_masked_tile_;  // for any of the warp's rows
  float reference_ = kNoScore;
  float sum_ = 0;
};

// Rows of 256 leave the second warpgroup without columns: it only helps with the softmax.
template <class T, bool HasColumns>
class Accumulator {
 public:
  __device__ Accumulator(const Call& call, const RowCopy& copy, typename T::Shared& shared, int warp)
      : call_(call), copy_(copy), shared_(shared), warp_(warp) {
    const int column = (8 * warp + lane_index() / 4) * Latent::kBits + (swaps() ? 8 : 0);
    octet_ = T::token_in_slot(2 * quad_lane()) * copy.latent_stride + column;
  }

  __device__ void run() {
    for_each_piece(shared_.plan, [&](const Assignment& assignment) {
      const Piece& piece = assignment.piece;
      Softmax softmax(query_row(piece).seen(call_.problem, piece.job));
      Out out = {};
      const int end = uniform(piece.end_tile);
      for (int tile = uniform(piece.first_tile); tile < end; ++tile) add_tile(softmax, tile, out);
      finish(assignment, query_row(piece), softmax, out);
    });
  }

 private:
  using Latent = typename T::Latent;
  using Softmax = RowSoftmax<T>;
  using Out = float[4][T::kSums];  // [pair of columns][as the product leaves it]

  __device__ static int quad_lane() { return lane_index() % 4; }
  __device__ static bool swaps() { return T::kStaggers && lane_index() % 2 != 0; }
  __device__ static int row_of(int sum) { return sum / 4 * 8 + 2 * quad_lane() + sum % 2; }

  [[nodiscard]] __device__ QueryRow query_row(const Piece& piece) const {
    return {call_, piece.job, piece.first_row + smaller(Softmax::row(), piece.rows - 1)};
  }

  __device__ void add_tile(Softmax& softmax, int tile, Out& out) {
    const typename T::Scored& scored = shared_.scored[handoff_.index];
    wait(shared_.scores_ready[handoff_.index], handoff_.lap);
    Fetched fetched[4];
    if (HasColumns && T::kRows == 16) fetch(scored, 0, fetched[0]);
    const float shrink = softmax.weigh(scored, shared_.stages[stage_.index], tile, shared_.weights[turn_]);
    if (Softmax::leads()) shared_.shrinks[turn_][Softmax::row()] = shrink;
    ptx::async_proxy_fence();

    if (HasColumns && T::kRows > 16) fetch(scored, 0, fetched[0]);  // there are no registers for it sooner
    if (ptx::barrier_any(kValueBarrier, kRoleThreads, shrink != 1)) rescale(out);
    if (HasColumns) {
      multiply(scored, fetched, out);
    } else {
      release();
    }
    stage_.step();
    handoff_.step();
    turn_ ^= 1;
  }

  __device__ void release() const { arrive(shared_.drained[stage_.index]); }

  __device__ void rescale(Out& out) const {
#pragma unroll
    for (int i = 0; i < T::kSums; i += 4) {
      const float2 shrink = *reinterpret_cast<const float2*>(&shared_.shrinks[turn_][row_of(i)]);
#pragma unroll
      for (auto& sums : out)
        sums[i] *= shrink.x, sums[i + 1] *= shrink.y, sums[i + 2] *= shrink.x, sums[i + 3] *= shrink.y;
    }
  }

  // A lane's eight columns of its four tokens in one step of 16 slots.
  struct Fetched {
    uint32_t words[4][Latent::kBits == 16 ? 2 : 1][2];
    uint32_t bytes[2][4];  // instead, where the score warps expanded the codes
    uint32_t ratios[2];
  };

  __device__ void fetch(const typename T::Scored& scored, int step, Fetched& fetched) const {
    const int lane = lane_index();
    if constexpr (T::kExpands) {
      const int place = 16 * step + (lane % 16 ^ lane / 8 % 2);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        ptx::ldmatrix_transposed(fetched.bytes[i],
                                 ptx::shared_address(scored.bytes[4 * warp_ + 2 * i + lane / 16][place]));
      }
    } else {
      const typename T::Stage& stage = shared_.stages[stage_.index];
      const uint32_t octet = ptx::shared_address(stage.rows) + octet_;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t from = octet + T::token_in_slot(16 * step + i / 2 * 8 + i % 2) * copy_.latent_stride;
        load_words(fetched.words[i][0], from);
        if constexpr (T::kStaggers) load_words(fetched.words[i][1], from ^ 8);
      }
      if constexpr (T::Scales::kBlock == kDsBlock) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          fetched.ratios[i] = ptx::load_shared<uint32_t>(
              ptx::shared_address(&stage.notes.ratio[warp_ / 2][16 * step + 8 * i + 2 * quad_lane()]));
        }
      }
    }
  }

  // The first operand of the product for the columns of pair `m`.
  __device__ static void widen(const Fetched& fetched, int m, uint32_t (&a)[4]) {
#pragma unroll
    for (int late = 0; late < 2; ++late) {
      uint2 pairs;
      if constexpr (T::kExpands) {
        const uint32_t bytes = fetched.bytes[m / 2][m % 2 * 2 + late];
        pairs = {Latent::even_bytes(bytes), Latent::odd_bytes(bytes)};
      } else {
        uint32_t octets[2][Latent::kBits / 4];
#pragma unroll
        for (int i = 0; i < Latent::kBits / 2; ++i) {
          const auto& loads = fetched.words[2 * late + i % 2];
          octets[i % 2][i / 2] = swaps() ? loads[i / 4 ^ int{T::kStaggers}][i / 2 % 2] : loads[i / 4][i / 2 % 2];
        }
        pairs = Latent::pairs_across_tokens(octets[0], octets[1], m);
      }
      if constexpr (T::Scales::kBlock == kDsBlock) {
        pairs = {ptx::mul_f16x2(pairs.x, fetched.ratios[late]), ptx::mul_f16x2(pairs.y, fetched.ratios[late])};
      }
      a[2 * late] = pairs.x;
      a[2 * late + 1] = pairs.y;
    }
  }

  __device__ void multiply(const typename T::Scored& scored, Fetched (&fetched)[4], Out& out) const {
    const ptx::Descriptor weights = slab_descriptor(shared_.weights[turn_]);
#pragma unroll
    for (int first = 0; first < 16; first += T::kBatch) {
      const int step = first / 4;
      const int end = first + T::kBatch;
      uint32_t a[T::kBatch][4];
#pragma unroll
      for (int i = first; i < end; ++i) widen(fetched[step], i % 4, a[i - first]);
      ptx::pin(a);
      if (end % 4 == 0 && step < 3) fetch(scored, step + 1, fetched[step + 1]);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = first; i < end; ++i)
        ptx::wgmma<Latent::kOperand>(out[i % 4], a[i - first], weights + 32 * step, true);
      ptx::wgmma_commit();
      if (end == 16) release();
      ptx::wgmma_wait<1>();
    }
    ptx::wgmma_wait<0>();
    ptx::pin(out);
  }

  // The eight neighbouring columns that this thread writes of the row of sum i. Returns their packet's number.
  __device__ int gather(const Out& out, int i, int g, Columns& packet) const {
#pragma unroll
    for (int m = 0; m < 4; ++m) packet[2 * m] = out[m][i], packet[2 * m + 1] = out[m][i + 2];
    if constexpr (!T::kExpands) return 8 * warp_ + g;

    // Two quads hold 16 columns between them, in alternate pairs.
    const bool odd = g % 2 != 0;
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const float mine = odd ? out[2 + e / 2][i + e % 2 * 2] : out[e / 2][i + e % 2 * 2];
      const float theirs =
          __shfl_xor_sync(kAllLanes, odd ? out[e / 2][i + e % 2 * 2] : out[2 + e / 2][i + e % 2 * 2], 4);
      packet[e / 2 * 4 + e % 2] = odd ? theirs : mine;
      packet[e / 2 * 4 + e % 2 + 2] = odd ? mine : theirs;
    }
    return warp_ / 2 * 16 + g / 2 * 4 + warp_ % 2 * 2 + g % 2;
  }

  __device__ void finish(const Assignment& assignment, QueryRow row, const Softmax& softmax, const Out& out) const {
    constexpr PartialLayout kPartial = T::kPartial;
    const Problem& problem = call_.problem;
    const Piece& piece = assignment.piece;
    const bool whole = piece.whole();
    uint8_t* slot = call_.partials + assignment.slot * kPartial.bytes();

    const int rows = piece.rows;
    const float scale = T::Cache::kId == Format::kFp8 ? problem.cache.tensor_scale.get() : 1;
    const RowTotal total = softmax.total(problem, piece, row.head);
    if (Softmax::leads()) {
      shared_.results[Softmax::row()].factor = total.normalizer * scale;
      if (!whole) {
        reinterpret_cast<float*>(slot + kPartial.log_sums())[Softmax::row()] = total.log_sum;
      } else if (Softmax::row() < rows) {
        shared_.results[Softmax::row()].out = row.in(problem.out);
        write_lse(problem, row, total.log_sum * kLn2);
      }
    }
    ptx::barrier_sync(kValueBarrier, kRoleThreads);
    if (!HasColumns) return;

    if (whole) {
      for_each_packet(out, [&](int row, int column, const Columns& packet) {
        const RowResult result = shared_.results[row];
        if (row < rows) write_output(problem.out_type, result.out, column, packet, result.factor);
      });
    } else {
      for_each_packet(out, [&](int row, int column, const Columns& packet) {
        write_partial(slot, kPartial, row * kPartial.row_packets + column, packet, shared_.results[row].factor);
      });
    }
  }

  template <class Write>
  __device__ void for_each_packet(const Out& out, Write write) const {
    const auto lane = static_cast<int>(kept(lane_index()));
#pragma unroll
    for (int i = 0; i < T::kSums; ++i) {
      if (i % 4 >= 2) continue;
      Columns packet;
      const int column = gather(out, i, lane / 4, packet);
      write(i / 4 * 8 + lane % 4 * 2 + i % 2, column, packet);
      if (i % 8 == 5) __syncwarp();  // bounds how many packets the compiler keeps in registers
    }
  }

  const Call& call_;
  const RowCopy& copy_;
  typename T::Shared& shared_;
  int warp_;
  uint32_t octet_;  // the offset of the thread's first load
  int turn_ = 0;
  Cursor<T::kStages> stage_;
  Cursor<T::kHandoffs> handoff_;
};

}  // namespace lkv::cuda::narrow
