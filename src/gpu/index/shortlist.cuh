// Narrows a long request to the few quads that can hold its best keys, from their peaks alone.
//
// Divide the keys into any groups. If `topk` groups each have a key of some rank or better, no key below that rank is
// taken, and neither is any of a quad whose peak is below it.
#pragma once

#include "gpu/index/arguments.hpp"
#include "gpu/index/radix.cuh"

namespace lkv::gpu {

// The quads that a thread holds in its registers.
constexpr int kThreadQuads = 4;

// It lies in shared memory.
template <class Block>
struct Shortlist {
  static constexpr int kRoom = kThreadQuads * Block::kThreads;

  int32_t quads[kRoom];             // in the order of their positions
  uint32_t marks[Block::kThreads];  // a bit for each quad of a round

  // Returns how many quads can hold one of the best keys. They are listed only if there is room for all.
  __device__ int make(const uint4* peaks, int octets, int topk, RadixSelection<Block>& radix) {
    const uint32_t bound = find_bound(peaks, octets, topk, radix);
    int count = 0;
    LKV_KEEP_ROLLED
    for (int first = 0; first < octets && count <= kRoom; first += kRoundOctets) {
      mark(peaks + first, octets - first, bound);
      Block::sync();
      uint32_t own = marks[Block::thread()];
      const auto sums = radix.sums.of_threads(Block::count_bits(own));
      int place = count + sums.before;
      count += sums.total;
      if (count > kRoom) break;
      const int first_quad = first * kOctetQuads + Block::thread() * 32;
      LKV_KEEP_ROLLED
      for (; own != 0; own &= own - 1) quads[place++] = first_quad + Block::lowest_bit(own);
    }
    Block::sync();
    return count;
  }

 private:
  static constexpr int kThreadOctets = 32 / kOctetQuads;
  static constexpr int kRoundOctets = kThreadOctets * Block::kThreads;
  static constexpr uint32_t kPeakBits = 0xffff0000U;

  // Calls use(i, peak) for an octet's quads. A peak comes in the upper half of its word, over anything.
  template <class Use>
  __device__ static void each_peak(uint4 octet, Use use) {
    const uint32_t words[4] = {octet.x, octet.y, octet.z, octet.w};
#pragma unroll
    for (int i = 0; i < kOctetQuads; ++i) use(i, i % 2 == 0 ? words[i / 2] << 16 : words[i / 2]);
  }

  // A thread has eight groups. A group's quads lie far apart, since good keys often lie together.
  __device__ static uint32_t find_bound(const uint4* peaks, int octets, int topk, RadixSelection<Block>& radix) {
    uint32_t groups[kOctetQuads] = {};
    LKV_KEEP_ROLLED
    for (int first = Block::thread(); first < octets; first += kRoundOctets) {
      uint4 loaded[kThreadOctets];
#pragma unroll
      for (int j = 0; j < kThreadOctets; ++j) {
        loaded[j] = first + j * Block::kThreads < octets ? peaks[first + j * Block::kThreads] : uint4{};
      }
#pragma unroll
      for (const uint4& octet : loaded)
        each_peak(octet, [&](int i, uint32_t peak) { groups[i] = max(groups[i], peak); });
    }
    const auto each_group = [&](auto use) {
#pragma unroll
      for (const uint32_t peak : groups) use(peak & kPeakBits);
    };
    return radix.find(topk, 2, each_group).rank;
  }

  // Neighbouring threads read neighbouring octets, but each must list neighbouring quads. So the marks go through here.
  __device__ void mark(const uint4* peaks, int octets, uint32_t bound) {
#pragma unroll
    for (int j = 0; j < kThreadOctets; ++j) {
      const int octet = j * Block::kThreads + Block::thread();
      uint32_t bits = 0;
      if (octet < octets) each_peak(peaks[octet], [&](int i, uint32_t peak) { bits |= peak >= bound ? 1U << i : 0; });
      reinterpret_cast<uint8_t*>(marks)[octet] = static_cast<uint8_t>(bits);
    }
  }
};

}  // namespace lkv::gpu
