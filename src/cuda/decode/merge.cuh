// Merging the partial results of a pass that was split. Each of its pieces has a slice of the output to merge.
#pragma once

#include "cuda/decode/results.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/global.cuh"

namespace lkv::cuda {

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

  __device__ void add(uint4 stored, uint32_t exponent, float log_sum) {
    const float weight = ptx::ex2(log_sum - reference);
    const float factor = weight * __uint_as_float(exponent << 23);
    const uint32_t words[4] = {stored.x, stored.y, stored.z, stored.w};
    sum += weight;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair = ptx::floats_from_f16x2(words[i]);
      values[2 * i] += factor * pair.x;
      values[2 * i + 1] += factor * pair.y;
    }
  }

  // Combines the lanes that lie a multiple of `first` apart.
  __device__ void combine_lanes(int first) {
    if (first == 32) return;
    float target = reference;
    LKV_KEEP_ROLLED
    for (int bit = first; bit < 32; bit *= 2) target = fmaxf(target, __shfl_xor_sync(kAllLanes, target, bit));
    raise_to(target);
    LKV_KEEP_ROLLED
    for (int bit = first; bit < 32; bit *= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, bit);
#pragma unroll
      for (float& value : values) value += __shfl_xor_sync(kAllLanes, value, bit);
    }
  }
};

// Merges packets [begin, end). 2^lane_bits lanes share a packet, and a thread has Width packets of Depth pieces in
// flight at once: the time goes into waiting for loads.
template <int Threads, int Width, int Depth>
__device__ __forceinline__ void merge_packets(const Call& call, PartialLayout layout, const Piece& piece,
                                              const Split& split, int begin, int end, int lane_bits, int thread) {
  const int warp_packets = 32 >> lane_bits;
  const int part = lane_index() >> (5 - lane_bits);
  const int step = Threads >> lane_bits;
  LKV_KEEP_ROLLED
  for (int base = begin + thread / 32 * warp_packets; base < end; base += Width * step) {
    const int first_packet = base + (lane_index() & (warp_packets - 1));
    MergedPacket merged[Width];
    LKV_KEEP_ROLLED
    for (int first = part; first < split.count; first += Depth << lane_bits) {
      uint4 stored[Width][Depth] = {};
      uint32_t exponents[Width][Depth] = {};
      float log_sums[Width][Depth];
#pragma unroll
      for (int i = 0; i < Width * Depth; ++i) {
        const int packet = first_packet + i / Depth * step;
        const int source = first + (i % Depth << lane_bits);
        const uint8_t* slot = call.partials + split.slot(source) * layout.bytes();
        log_sums[i / Depth][i % Depth] = -INFINITY;
        if (packet >= end || source >= split.count) continue;
        stored[i / Depth][i % Depth] = reinterpret_cast<const uint4*>(slot)[packet];
        exponents[i / Depth][i % Depth] = slot[layout.exponents() + packet];
        log_sums[i / Depth][i % Depth] =
            reinterpret_cast<const float*>(slot + layout.log_sums())[packet / layout.row_packets];
      }
#pragma unroll
      for (int w = 0; w < Width; ++w) {
        float target = merged[w].reference;
#pragma unroll
        for (const float log_sum : log_sums[w]) target = fmaxf(target, log_sum);
        merged[w].raise_to(target);
#pragma unroll
        for (int d = 0; d < Depth; ++d) merged[w].add(stored[w][d], exponents[w][d], log_sums[w][d]);
      }
      if (Width > 1) break;  // those take all their pieces at once
    }
#pragma unroll
    for (int w = 0; w < Width; ++w) {
      MergedPacket& result = merged[w];
      if (Width == 1) result.combine_lanes(warp_packets);
      const int packet = first_packet + w * step;
      if (packet >= end || part > 0) continue;
      const QueryRow row(call, piece.job, piece.first_row + packet / layout.row_packets);
      const int column = packet % layout.row_packets;
      const float normalizer = result.sum == 0 ? 0 : ptx::rcp(result.sum);
      write_output(call.problem.out_type, row.in(call.problem.out), column, result.values, normalizer);
      if (column == 0) write_lse(call.problem, row, (result.reference + ptx::lg2(result.sum)) * kLn2);
    }
  }
}

// Merges slices [first, end) of split.count. The order of the additions depends on that count alone, so the bits don't
// depend on who merges.
template <int Threads>
__device__ __forceinline__ void merge_slices(const Call& call, PartialLayout layout, const Piece& piece,
                                             const Split& split, int first, int end, int thread) {
  const int packets = piece.rows * layout.row_packets;
  const int size = ceil_div(packets / 2, split.count) * 2;  // whole sectors
  const int from = first * size;
  const int to = smaller(end * size, packets);
  if (split.count <= 3) {
    merge_packets<Threads, 2, 3>(call, layout, piece, split, from, to, 0, thread);
  } else {
    const int lane_bits = smaller(29 - __clz(split.count), 5);
    merge_packets<Threads, 1, 8>(call, layout, piece, split, from, to, lane_bits, thread);
  }
}

// A block's part in the merge of one pass.
struct Duty {
  Piece piece;  // no rows: no duty
  Split split;
  bool all_arrived;
  bool sweep;
};

// A block shares at most two passes with others: the one that it continues, and the one that it leaves unfinished.
struct Duties {
  Duty of[2];

  __device__ void clear() { of[0].piece.rows = of[1].piece.rows = 0; }
  __device__ void add(const Piece& piece, const Split& split) { of[split.index == 0] = {piece, split, false, false}; }
};

// The blocks of a split meet at a counter. Nothing guarantees that they are all resident at once, so a block waits only
// so long, then leaves its slice undone and says so. The last to leave sweeps up, and resets the counter.
class Meeting {
 public:
  __device__ Meeting(const Call& call, const Split& split)
      : counter_(call.counters + split.first_slot / 2 * kCounterStride), count_(split.count) {}

  __device__ bool arrive_and_wait() const {
    ptx::add_release(counter_, kArrival);
    LKV_KEEP_ROLLED
    for (int poll = 0; poll < kPatience; ++poll) {
      if (ptx::load_acquire(counter_) % kDeparture == count_) return true;
    }
    return false;
  }

  // Returns the counter with this departure in it.
  [[nodiscard]] __device__ uint32_t leave(bool does_its_slice) const {
    const uint32_t change = does_its_slice ? kDeparture : kDeparture + kUndone;
    return atomicAdd(counter_, change) + change;
  }

  // Returns whether this block must merge every slice.
  [[nodiscard]] __device__ bool close(uint32_t state) const {
    if (state % kUndone / kDeparture != count_) return false;
    *counter_ = 0;
    if (state >= kUndone) ptx::fence_acq_rel();
    return state >= kUndone;
  }

 private:
  static constexpr uint32_t kArrival = 1;
  static constexpr uint32_t kDeparture = 1U << 10;
  static constexpr uint32_t kUndone = 1U << 20;
  static constexpr int kPatience = 512;  // polls: some 200 microseconds

  uint32_t* counter_;
  uint32_t count_;
};

// The Threads threads that wrote the block's partial results call this after its last piece.
template <int Threads>
__device__ __forceinline__ void merge_splits(const Call& call, PartialLayout layout, Duties& duties, int thread,
                                             uint32_t barrier) {
  ptx::barrier_sync(barrier, Threads);
  if (duties.of[0].piece.rows == 0 && duties.of[1].piece.rows == 0) return;

  Duty& mine = duties.of[thread / 32 % 2];
  const bool delegate = (thread == 0 || thread == 32) && mine.piece.rows > 0;
  uint32_t state = 0;
  if (delegate) {
    const Meeting meeting(call, mine.split);
    mine.all_arrived = meeting.arrive_and_wait();
    state = meeting.leave(mine.all_arrived);
  }
  LKV_KEEP_ROLLED
  for (int step = 0; step < 4; ++step) {
    const bool sweeping = step >= 2;
    if (step == 2 && delegate) mine.sweep = Meeting(call, mine.split).close(state);
    if (step % 2 == 0) ptx::barrier_sync(barrier, Threads);
    const Duty& duty = duties.of[step % 2];
    if (duty.piece.rows == 0 || !(sweeping ? duty.sweep : duty.all_arrived)) continue;
    const int first = sweeping ? 0 : duty.split.index;
    merge_slices<Threads>(call, layout, duty.piece, duty.split, first, sweeping ? duty.split.count : first + 1, thread);
  }
}

}  // namespace lkv::cuda
