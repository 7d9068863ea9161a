// A block's radix selection among ranks.
#pragma once

#include "core/schedule/ranking.hpp"
#include "gpu/index/block_sums.cuh"

namespace lkv::gpu {

constexpr int kRankDigits = 1 << kRankDigitBits;

// It lies in shared memory.
template <class Block>
struct RadixSelection {
  int32_t counts[kRankDigits];
  BlockSums<Block> sums;
  uint32_t digit;  // of the threshold
  int32_t ties;
  int32_t left_out;  // of the ranks that have the threshold's digits so far

  // Comes before the first find(), with a barrier between. find() leaves the counts clear.
  __device__ void clear() {
#pragma unroll
    for (int i = 0; i < kThreadDigits; ++i) counts[highest_digit() - i] = 0;
  }

  // The threshold of the best `topk` ranks; after fewer passes than kRankPasses, a lower bound of it. Each pass fixes
  // one more digit, by counting the ranks that share the digits so far. each_rank(f) calls f for this thread's.
  template <class EachRank>
  __device__ Threshold find(int topk, int passes, EachRank each_rank) {
    Threshold threshold{0, topk};
    uint32_t fixed = 0;
    LKV_KEEP_ROLLED
    for (int pass = 0; pass < passes; ++pass) {
      const int shift = rank_shift(pass);
      const uint32_t digits = ~fixed >> shift;
      each_rank([&](uint32_t rank) {
        if ((rank & fixed) == threshold.rank) Block::increment(counts[rank >> shift & digits]);
      });
      Block::sync();
      choose_digit(threshold.ties);
      Block::sync();
      threshold = {threshold.rank | digit << shift, ties};
      fixed |= digits << shift;
      if (left_out == 0) break;  // all that begin so are taken, so the other digits may stay 0
    }
    return threshold;
  }

 private:
  static constexpr int kThreadDigits = kRankDigits / Block::kThreads;

  __device__ static int highest_digit() { return kRankDigits - 1 - Block::thread() * kThreadDigits; }

  // Finds the digit at which the counts, added from the top, reach `wanted`.
  __device__ void choose_digit(int wanted) {
    int own[kThreadDigits];
    int own_sum = 0;
#pragma unroll
    for (int i = 0; i < kThreadDigits; ++i) own_sum += own[i] = counts[highest_digit() - i];
    clear();
    const int wave_sum = Block::reduce_add(own_sum);
    wanted -= sums.of_waves(wave_sum).before;
    if (wanted <= 0 || wanted > wave_sum) return;
    wanted -= Block::sum_through_lane(own_sum) - own_sum;
#pragma unroll
    for (int i = 0; i < kThreadDigits; ++i) {
      if (wanted > 0 && wanted <= own[i]) digit = highest_digit() - i, ties = wanted, left_out = own[i] - wanted;
      wanted -= own[i];
    }
  }
};

}  // namespace lkv::gpu
