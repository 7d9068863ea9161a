// Narrows a long request to the few quads that can hold its best keys, from their peaks alone.
//
// Divide the keys into any groups. If `topk` groups each have a key of some rank or better, no key below that rank is
// taken, and neither is any of a quad whose peak is below it.
#pragma once

#include "gpu/index/arguments.hpp"
#include "gpu/index/radix.cuh"

namespace lkv::gpu {

// The most quads of a shortlist. A block holds as many in its registers.
constexpr int kListedQuads = 4096;

// It lies in shared memory.
template <class Block>
struct Shortlist {
  int32_t quads[kListedQuads];  // in the order of their positions

  struct Outcome {
    int count;  // of the quads that can hold one of the best keys. They are listed only if there is room for all
    RankWindow window;  // which has the ranks of all the best keys
  };

  __device__ Outcome make(const uint4* peaks, int octets, int topk, RadixSelection<Block>& radix) {
    const auto [bound, top] = find_bound(peaks, octets, topk, radix);
    int count = 0;
    LKV_KEEP_ROLLED
    for (int first = 0; first < octets; first += kRoundOctets) {
      // A thread takes as few words of marks as will do.
      const int words = min(ceil_div(octets - first, 4 * Block::kThreads), +kThreadWords);
      mark(peaks + first, octets - first, words, bound);
      Block::sync();
      uint32_t own[kThreadWords];
      int own_count = 0;
#pragma unroll
      for (int i = 0; i < kThreadWords; ++i) {
        own[i] = i < words ? marks_[Block::thread() * words + i] : 0;
        own_count += Block::count_bits(own[i]);
      }
      const auto sums = radix.sums.of_threads(own_count);
      const int place = count + sums.before;
      count += sums.total;
      if (count > kListedQuads) break;
      int32_t* end = quads + place;
#pragma unroll
      for (int i = 0; i < kThreadWords; ++i) {
        end += Block::count_bits(own[i]);
        list(own[i], first * kOctetQuads + (Block::thread() * words + i) * 32, end);
      }
    }
    Block::sync();
    const int shift = Block::floor_log2(static_cast<int>(top - bound) | 1) + 1 + kPeakShift - kRankDigitBits;
    return {count, {(top + 1) << kPeakShift, shift}};
  }

 private:
  static constexpr int kRoundOctets = 4096;
  static constexpr int kThreadOctets = kRoundOctets / Block::kThreads;
  static constexpr int kThreadWords = kThreadOctets / 4;

  // There are 8,192 groups, which a thread keeps like octets of peaks.
  static constexpr int kGroupOctets = 1024 / Block::kThreads;

  // Neighbouring threads read neighbouring octets.
  __device__ static uint4 own_octet(const uint4* peaks, int octets, int i) {
    return i * Block::kThreads < octets - Block::thread() ? (peaks + Block::thread())[i * Block::kThreads] : uint4{};
  }

  struct Peaks {
    uint32_t bound;  // which `topk` groups reach
    uint32_t top;
  };

  // A group's quads lie far apart, since good keys often lie together.
  __device__ static Peaks find_bound(const uint4* peaks, int octets, int topk, RadixSelection<Block>& radix) {
    uint32_t groups[kGroupOctets][4] = {};
    LKV_KEEP_ROLLED
    for (int first = 0; first < octets; first += kRoundOctets) {
      uint4 loaded[kThreadOctets];
#pragma unroll
      for (int i = 0; i < kThreadOctets; ++i) loaded[i] = own_octet(peaks + first, octets - first, i);
#pragma unroll
      for (int i = 0; i < kThreadOctets; ++i) {
        const uint32_t words[4] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          groups[i % kGroupOctets][j] = Block::max_of_halves(groups[i % kGroupOctets][j], words[j]);
        }
      }
    }
    uint32_t tops = 0;
#pragma unroll
    for (int i = 0; i < 4 * kGroupOctets; ++i) tops = Block::max_of_halves(tops, groups[i / 4][i % 4]);
    const uint32_t top = radix.sums.largest(max(tops >> 16, tops & 0xffff));
    // One pass does where the bound has the sign of the top, and is at least 2^-32 times as large.
    const auto each_group = [&](auto use) {
#pragma unroll
      for (int i = 0; i < 4 * kGroupOctets; i += 2) {
        const uint32_t* words = &groups[i / 4][i % 4];
        use(uint4{words[0] & 0xffff, words[0] >> 16, words[1] & 0xffff, words[1] >> 16});
      }
    };
    return {radix.find(topk, {top + 1, 0}, {1U << kPeakBits, kPeakBits - kRankDigitBits}, each_group).rank, top};
  }

  // Lists the marked quads from the last, which goes just before `end`.
  __device__ static void list(uint32_t marks, int first_quad, int32_t* end) {
    LKV_KEEP_ROLLED
    while (marks != 0) {
      const int bit = Block::floor_log2(static_cast<int>(marks));
      *--end = first_quad + bit;
      marks ^= 1U << bit;
    }
  }

  // Bit i is set if quad i's peak reaches the bound. This much more carries such a peak into its sixteenth bit.
  __device__ static uint32_t marks_of(uint4 octet, uint32_t bound) {
    const uint32_t lift = (0x8000 - bound) * 0x10001;
    const uint32_t words[4] = {octet.x, octet.y, octet.z, octet.w};
    uint32_t carries = 0;
#pragma unroll
    for (const uint32_t word : words) carries = carries >> 2 | ((word + lift) & 0x80008000U);
    return (carries >> 9 | carries >> 24) & 0xff;
  }

  // A thread must list neighbouring quads, which are not those that it reads. So the marks go through shared memory.
  // Zeros past the last octet are marked only under a bound of 0, when there is no room for all quads anyway.
  __device__ void mark(const uint4* peaks, int octets, int words, uint32_t bound) {
#pragma unroll
    for (int word = 0; word < kThreadWords; ++word) {
      if (word >= words) break;
      uint4 loaded[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) loaded[i] = own_octet(peaks, octets, 4 * word + i);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int octet = (4 * word + i) * Block::kThreads + Block::thread();
        reinterpret_cast<uint8_t*>(marks_)[octet] = static_cast<uint8_t>(marks_of(loaded[i], bound));
      }
    }
  }

  uint32_t marks_[kRoundOctets / 4];  // a bit for each quad of a round
};

}  // namespace lkv::gpu
