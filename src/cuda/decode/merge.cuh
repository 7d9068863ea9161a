// Merging the partial results of a pass that was split. Each of its pieces has a slice of the output to merge.
#pragma once

#include "cuda/decode/results.cuh"

namespace lkv::cuda {

// It has no default values, since nvcc 13.0 applies those only to the first row of a two-dimensional array.
struct StoredPacket {
  uint4 values;
  uint32_t exponent;
  float log_sum;
};

// The exponent of a packet that is stored as it is.
constexpr uint32_t kUnitPacketExponent = 127;

// One packet's running sum over partial results.
struct MergedPacket {
  Columns values = {};
  float reference = kNoScore;
  float sum = 0;

  __device__ void raise_to(float target) {
    const float shrink = ptx::ex2(reference - target);
    reference = target;
    sum *= shrink;
#pragma unroll
    for (float& value : values) value *= shrink;
  }

  __device__ void add(const StoredPacket& stored) {
    const float weight = ptx::ex2(stored.log_sum - reference);
    const float factor = weight * __uint_as_float(stored.exponent << 23);
    const uint32_t words[4] = {stored.values.x, stored.values.y, stored.values.z, stored.values.w};
    sum += weight;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = ptx::floats_from_f16x2(words[i]);
      values[2 * i] += factor * pair.x;
      values[2 * i + 1] += factor * pair.y;
    }
  }

  // Adds the first `count` packets. The lanes that lie a multiple of `lane_step` apart take the same reference.
  template <bool First, int Count>
  __device__ void add(const StoredPacket (&packets)[Count], int count, int lane_step) {
    float target = reference;
#pragma unroll
    for (const StoredPacket& packet : packets) target = fmaxf(target, packet.log_sum);
#pragma unroll
    for (int bit = 16; bit > 0 && bit >= lane_step; bit /= 2)
      target = fmaxf(target, __shfl_xor_sync(kAllLanes, target, bit));
    if (!First) raise_to(target);
    reference = target;
#pragma unroll
    for (int i = 0; i < Count - 1; ++i) add(packets[i]);
    if (count >= Count) add(packets[Count - 1]);
  }

  __device__ void add_lanes(int lane_step) {
    LKV_KEEP_ROLLED
    for (int bit = lane_step; bit < 32; bit *= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, bit);
#pragma unroll
      for (float& value : values) value += __shfl_xor_sync(kAllLanes, value, bit);
    }
  }
};

// Where one packet lies in each of a thread's pieces, which are neighbours in the workspace.
class Source {
 public:
  Source() = default;

  // The addresses are kept, so that they are worked out while the block still waits for the others.
  __device__ Source(const uint8_t* slot, PartialLayout layout, uint32_t packet)
      : values_(kept(slot + 16 * packet)),
        exponent_(kept(slot + (layout.exponents() + packet))),
        log_sum_(kept(slot + (layout.log_sums() + packet / layout.row_packets * 4))) {}

  // Only starts the loads, of `count` pieces at most. The first is `offset` bytes from its place in the row of slots.
  template <int Depth>
  __device__ void load(PartialLayout layout, int count, uint32_t offset, StoredPacket (&stored)[Depth]) const {
#pragma unroll
    for (int d = 0; d < Depth; ++d) {
      stored[d] = {{}, 0, -INFINITY};
      if (d >= count) continue;
      const uint32_t at = d == 0 ? offset : d * layout.bytes();
      stored[d] = {*reinterpret_cast<const uint4*>(values_ + at), exponent_[at],
                   *reinterpret_cast<const float*>(log_sum_ + at)};
    }
  }

  __device__ void skip(int bytes) { values_ += bytes, exponent_ += bytes, log_sum_ += bytes; }

 private:
  const uint8_t* values_;
  const uint8_t* exponent_;
  const uint8_t* log_sum_;
};

// Merges packets [begin, end). 2^lane_bits lanes share a packet, and a thread has Width packets of Depth pieces in
// flight. The threads work out their addresses first, then all call ready(), which says whether the partial results are
// there.
template <int Threads, int Width, int Depth, class Ready>
__device__ __forceinline__ void merge_packets(const Call& call, PartialLayout layout, const Piece& piece,
                                              const Split& split, int begin, int end, int lane_bits, int thread,
                                              Ready ready) {
  const Problem& problem = call.problem;
  const int warp_packets = 32 >> lane_bits;
  const int part = (thread & 31) >> (5 - lane_bits);
  const int step = Threads >> lane_bits;
  const int each = (split.count + (1 << lane_bits) - 1) >> lane_bits;
  const int count = smaller(split.count - part * each, each);
  const uint8_t* slot = call.partials + (split.first_slot + part * each) * layout.bytes();
  const uint32_t first_offset = part == 0 ? split.first_offset * layout.bytes() : 0;
  const auto row_of = [&](uint32_t packet) {
    return QueryRow(call, piece.job, piece.first_row + packet / layout.row_packets);
  };
  int base = begin + thread / 32 * warp_packets;
  bool waiting = true;
  LKV_KEEP_ROLLED
  do {
    uint32_t packets[Width];
    Source sources[Width];
    uint8_t* outs[Width];
#pragma unroll
    for (int w = 0; w < Width; ++w) {
      const int packet = base + w * step + (thread & (warp_packets - 1));
      packets[w] = smaller(packet, end - 1);
      sources[w] = Source(slot, layout, packets[w]);
      outs[w] = packet < end && part == 0 ? row_of(packet).in(problem.out) : nullptr;
    }
    if ((waiting && !ready()) || base >= end) return;
    waiting = false;

    StoredPacket stored[Width][Depth];
#pragma unroll
    for (int w = 0; w < Width; ++w) sources[w].load(layout, count, first_offset, stored[w]);
#pragma unroll
    for (int w = 0; w < Width; ++w) {
      MergedPacket merged;
      merged.add<true>(stored[w], each, warp_packets);
      if constexpr (Width == 1) {
        sources[w].skip((Depth - 3) * layout.bytes());
        LKV_KEEP_ROLLED
        for (int done = Depth; done < each; done += 3) {
          StoredPacket more[3];
          sources[w].skip(3 * layout.bytes());
          sources[w].load(layout, count - done, 0, more);
          merged.add<false>(more, each - done, warp_packets);
        }
        merged.add_lanes(warp_packets);
      }
      if (outs[w] == nullptr) continue;
      const uint32_t column = packets[w] % layout.row_packets;
      write_output(problem.out_type, outs[w], column, merged.values, merged.sum == 0 ? 0 : ptx::rcp(merged.sum));
      if (column == 0) write_lse(problem, row_of(packets[w]), (merged.reference + ptx::lg2(merged.sum)) * kLn2);
    }
    base += Width * step;
  } while (base < end);
}

// Merges slices [first, end) of split.count. The order of the additions depends on that count alone, so the bits don't
// depend on who merges.
template <int Threads, class Ready>
__device__ __forceinline__ void merge_slices(const Call& call, PartialLayout layout, const Piece& piece,
                                             const Split& split, int first, int end, int thread, Ready ready) {
  const int packets = piece.rows * layout.row_packets;
  const int size = ceil_div(packets / 2, split.count) * 2;  // whole sectors
  const int from = first * size;
  const int to = smaller(end * size, packets);
  if (split.count <= 3) {
    merge_packets<Threads, 2, 3>(call, layout, piece, split, from, to, 0, thread, ready);
  } else {
    merge_packets<Threads, 1, 5>(call, layout, piece, split, from, to, smaller(29 - __clz(split.count), 5), thread,
                                 ready);
  }
}

}  // namespace lkv::cuda
