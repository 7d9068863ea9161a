// An exact radix selection.
#include <array>
#include <numeric>

#include "core/schedule/ranking.hpp"
#include "cpu/operations.hpp"

namespace lkv::cpu {
namespace {

// Each pass fixes one more digit of the rank, by counting the scores that share the digits so far.
Threshold find_threshold(std::span<const float> scores, int32_t topk) {
  Threshold threshold{0, topk};
  uint32_t fixed = 0;
  for (int pass = 0; pass < kRankPasses; ++pass) {
    const int shift = rank_shift(pass);
    const uint32_t digits = ~fixed >> shift;
    std::array<int32_t, 1 << kRankDigitBits> counts{};
    for (const float score : scores) {
      const uint32_t rank = rank_of(score);
      if ((rank & fixed) == threshold.rank) ++counts[rank >> shift & digits];
    }
    uint32_t digit = digits;
    for (; counts[digit] < threshold.ties; --digit) threshold.ties -= counts[digit];
    threshold.rank |= digit << shift;
    fixed |= digits << shift;
  }
  return threshold;
}

}  // namespace

int32_t top_k(std::span<const float> scores, int32_t topk, int32_t* positions) {
  const auto count = static_cast<int32_t>(scores.size());
  if (count <= topk) {
    std::iota(positions, positions + count, 0);
    return count;
  }
  Threshold threshold = find_threshold(scores, topk);
  for (int32_t i = 0, taken = 0; taken < topk; ++i) {
    const uint32_t rank = rank_of(scores[i]);
    if (rank > threshold.rank || (rank == threshold.rank && threshold.ties-- > 0)) positions[taken++] = i;
  }
  return topk;
}

}  // namespace lkv::cpu
