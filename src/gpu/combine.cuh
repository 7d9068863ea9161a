// Split-KV's combine: merging the partial results of a pass that was split. Each of its work items merges a slice of
// the output.
#pragma once

#include <bit>

#include "gpu/epilogue.cuh"

namespace lkv::gpu {

// Where one packet lies in each of a thread's work items, which are neighbours in the workspace.
template <class Wave>
class Source {
 public:
  Source() = default;

  // The addresses are pinned, so that they are worked out while the block still waits for the others.
  __device__ Source(const uint8_t* slot, PartialLayout layout, uint32_t packet)
      : values_(Wave::pinned(slot + 16 * packet)),
        exponent_(Wave::pinned(slot + (layout.exponents() + packet))),
        log_sum_(Wave::pinned(slot + (layout.log_sums() + packet / layout.row_packets * 4))) {}

  // Only starts the loads, of `count` work items at most. The first is `offset` bytes from its place in the row of
  // slots.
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

template <class Wave>
constexpr int kLaneBits = std::countr_zero(unsigned{Wave::kLanes});

// Merges packets [begin, end). 2^lane_bits lanes share a packet, and a thread has Width packets of Depth work items in
// flight. The threads work out their addresses first, then all call ready(), which says whether the partial results are
// there.
template <class Wave, int Threads, int Width, int Depth, class Ready>
__device__ __forceinline__ void combine_packets(const Call& call, PartialLayout layout, const WorkItem& item,
                                                const Split& split, int begin, int end, int lane_bits, int thread,
                                                Ready ready) {
  const Problem& problem = call.problem;
  const int wave_packets = Wave::kLanes >> lane_bits;
  const int part = (thread & (Wave::kLanes - 1)) >> (kLaneBits<Wave> - lane_bits);
  const int step = Threads >> lane_bits;
  const int each = (split.count + (1 << lane_bits) - 1) >> lane_bits;
  const int count = min(split.count - part * each, each);
  const uint8_t* slot = call.partials + (split.first_slot + part * each) * layout.bytes();
  const uint32_t first_offset = part == 0 ? split.first_offset * layout.bytes() : 0;
  const auto row_of = [&](uint32_t packet) {
    return QueryRow(call, item.job, item.first_row + packet / layout.row_packets);
  };
  int base = begin + thread / Wave::kLanes * wave_packets;
  bool waiting = true;
  LKV_KEEP_ROLLED
  do {
    uint32_t packets[Width];
    Source<Wave> sources[Width];
    uint8_t* outs[Width];
#pragma unroll
    for (int w = 0; w < Width; ++w) {
      const int packet = base + w * step + (thread & (wave_packets - 1));
      packets[w] = min(packet, end - 1);
      sources[w] = Source<Wave>(slot, layout, packets[w]);
      outs[w] = packet < end && part == 0 ? row_of(packet).in(problem.out) : nullptr;
    }
    if ((waiting && !ready()) || base >= end) return;
    waiting = false;

    StoredPacket stored[Width][Depth];
#pragma unroll
    for (int w = 0; w < Width; ++w) sources[w].load(layout, count, first_offset, stored[w]);
#pragma unroll
    for (int w = 0; w < Width; ++w) {
      MergedPacket<Wave> merged;
      merged.template add<true>(stored[w], each, wave_packets);
      if constexpr (Width == 1) {
        sources[w].skip((Depth - 3) * layout.bytes());
        LKV_KEEP_ROLLED
        for (int done = Depth; done < each; done += 3) {
          StoredPacket more[3];
          sources[w].skip(3 * layout.bytes());
          sources[w].load(layout, count - done, 0, more);
          merged.template add<false>(more, each - done, wave_packets);
        }
        merged.add_lanes(wave_packets);
      }
      if (outs[w] == nullptr) continue;
      const uint32_t column = packets[w] % layout.row_packets;
      float factor = merged.state.normalizer();
      if (problem.lse_without_sink)
        factor *= share_beside_sink<Wave>(problem, row_of(packets[w]).head, merged.state.lse());
      write_output<Wave>(problem.out_type, outs[w], column, merged.values, factor);
      if (column == 0) write_lse(problem, row_of(packets[w]), merged.state.lse() * kLn2);
    }
    base += Width * step;
  } while (base < end);
}

// Merges slices [first, end) of split.count. The order of the additions depends on that count alone, so the bits don't
// depend on who merges.
template <class Wave, int Threads, class Ready>
__device__ __forceinline__ void combine_slices(const Call& call, PartialLayout layout, const WorkItem& item,
                                               const Split& split, int first, int end, int thread, Ready ready) {
  const int packets = item.rows * layout.row_packets;
  const int size = ceil_div(packets / 2, split.count) * 2;  // whole sectors
  const int from = first * size;
  const int to = min(end * size, packets);
  if constexpr (Wave::kLanes == 32) {
    // With many splits of a wide block, so many lanes would share a packet that each load took a part of a sector.
    // Those kernels have the registers for more loads a lane instead.
    constexpr int kDepth = 17;  // eight lanes then cover 132 SMs
    if (layout.rows > 32 && split.count >= kDepth) {
      const int lane_bits = min(Wave::floor_log2(2 * ceil_div(split.count, kDepth) - 1), kLaneBits<Wave>);
      return combine_packets<Wave, Threads, 1, kDepth>(call, layout, item, split, from, to, lane_bits, thread, ready);
    }
  }
  if (split.count <= 3) {
    combine_packets<Wave, Threads, 2, 3>(call, layout, item, split, from, to, 0, thread, ready);
  } else {
    combine_packets<Wave, Threads, 1, 5>(call, layout, item, split, from, to,
                                         min(Wave::floor_log2(split.count) - 2, kLaneBits<Wave>), thread, ready);
  }
}

}  // namespace lkv::gpu
