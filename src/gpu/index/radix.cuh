// A block's radix selection among ranks.
#pragma once

#include "core/schedule/ranking.hpp"
#include "gpu/index/block_sums.cuh"

namespace lkv::gpu {

constexpr int kRankDigits = 1 << kRankDigitBits;

// As a Threshold's ties: no rank that equals it is left out.
constexpr int32_t kAllTies = INT32_MAX;

// kRankDigits digits of 2^shift ranks each.
struct RankWindow {
  uint32_t end;  // modulo 2^32
  int shift;
};

constexpr RankWindow kAllRanks{0, 32 - kRankDigitBits};

// It lies in shared memory.
template <class Block>
struct RadixSelection {
  alignas(16) int32_t counts[kRankDigits + 1];  // the last is for Block::count to spoil
  alignas(8) uint32_t digit;                    // of the threshold
  int32_t ties;
  BlockSums<Block> sums;

  // Comes before the first find(), with a barrier between. find() leaves the counts clear.
  __device__ void clear() {
#pragma unroll
    for (int i = 0; i < kThreadDigits; ++i) counts[highest_digit() - i] = 0;
  }

  // The threshold of the best `topk` ranks. A pass counts the ranks in each digit of a window, and the next pass looks
  // within the digit that has the threshold. No rank may lie above the first window; if too few lie in it, the search
  // starts again with `whole`, which has all. each_four(f) calls f with this thread's, as uint4.
  template <class EachFour>
  __device__ Threshold find(int topk, RankWindow window, RankWindow whole, EachFour each_four) {
    int wanted = topk;
    bool has_few = false;  // the window is narrow, and most ranks can be passed over
    LKV_KEEP_ROLLED
    while (true) {
      const uint32_t begin = window.end - (uint32_t{kRankDigits} << window.shift);  // modulo 2^32
      const auto count = [&](uint4 four) {
        const uint32_t ranks[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (const uint32_t rank : ranks) Block::count(counts, (rank - begin) >> window.shift, kRankDigits);
      };
      if (has_few) {
        const uint32_t width = window.end - begin;
        each_four([&](uint4 four) {
          if (min(min(min(four.x - begin, four.y - begin), four.z - begin), four.w - begin) < width) count(four);
        });
      } else {
        each_four(count);
      }
      Block::sync();
      const bool found = choose_digit(wanted);
      Block::sync();
      if (!found) {
        window = whole;
        continue;
      }
      const Threshold threshold{begin + (digit << window.shift), ties};
      if (threshold.ties == kAllTies || window.shift == 0) return threshold;
      wanted = threshold.ties;
      has_few = window.shift < kAllRanks.shift;
      window = {threshold.rank + (1U << window.shift), max(window.shift - kRankDigitBits, 0)};
    }
  }

 private:
  static constexpr int kThreadDigits = kRankDigits / Block::kThreads;

  __device__ static int highest_digit() { return kRankDigits - 1 - Block::thread() * kThreadDigits; }

  // Finds the digit at which the counts, added from the top, reach `wanted`. Returns whether they do.
  __device__ bool choose_digit(int wanted) {
    int own[kThreadDigits];
    int own_sum = 0;
#pragma unroll
    for (int i = 0; i < kThreadDigits; ++i) own_sum += own[i] = counts[highest_digit() - i];
    clear();
    const int wave_sum = Block::reduce_add(own_sum);
    const auto waves = sums.of_waves(wave_sum);
    const bool found = waves.total >= wanted;
    wanted -= waves.before;
    if (wanted <= 0 || wanted > wave_sum) return found;
    wanted -= Block::sum_through_lane(own_sum) - own_sum;
#pragma unroll
    for (int i = 0; i < kThreadDigits; ++i) {
      if (wanted > 0 && wanted <= own[i]) digit = highest_digit() - i, ties = wanted == own[i] ? kAllTies : wanted;
      wanted -= own[i];
    }
    return true;
  }
};

}  // namespace lkv::gpu
