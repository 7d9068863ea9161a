// From a slab's products with the heads to its keys' scores.
//
// Product is the matrix instruction:
//   kTakesPairs                       whether Groups may be 2
//   publish()                         makes this thread's writes to the queries visible to it, after the next barrier
//   multiply<Groups>(keys, pairs, offset, use)
//                                     calls use(tile, i, sums) with each tile's products with the i-th of one or two
//                                     groups, which start `offset` bytes after the first pair
#pragma once

#include "cuda/index/queries.cuh"
#include "cuda/ptx/relu.cuh"

namespace lkv::cuda::indexer {

// What each of a lane's rows has so far, from its heads of one query token.
struct RowSums {
  float rows[kLaneRows] = {};

  __device__ void add(int row, float product, float weight) { rows[row] = fmaf(ptx::relu(product), weight, rows[row]); }

  // Adds up each row over its four lanes, and leaves lane 4 g + r with the score of row r.
  template <class T>
  [[nodiscard]] __device__ float own_score(const Keys<T>& keys) const {
    const auto exchange = [](float low, float high, int bit) {
      const bool is_high = (lane_index() & bit) != 0;
      return (is_high ? high : low) + __shfl_xor_sync(kAllLanes, is_high ? low : high, bit);
    };
    return exchange(exchange(rows[0], rows[1], 1), exchange(rows[2], rows[3], 1), 2) * keys.factor;
  }
};

// Calls write(the score of the lane's own key) for each query token in turn. A product takes Groups of its groups.
template <int Groups, class Product, class T, class Write>
__device__ __forceinline__ void score_tokens(Keys<T>& keys, const Queries<T>& queries, int token_groups, Write write) {
  uint32_t own_weights = queries.weight_of(0, lane_index() % 4 * 2);
  int group = 0;
  LKV_KEEP_ROLLED
  do {
    RowSums sums;
    const int end = group + token_groups;
    LKV_KEEP_ROLLED
    do {
      float weights[Groups][8];
#pragma unroll
      for (int i = 0; i < 2 * Groups; ++i) {
        const auto four = ptx::load_shared<float4>(own_weights + i / 2 * 4 * kGroupHeads + i % 2 * 16);
        float* own = &weights[i / 2][i % 2 * 4];
        own[0] = four.x, own[1] = four.y, own[2] = four.z, own[3] = four.w;
      }
      const uint32_t offset = Groups == 2 ? group * (T::kPairBytes / 2) : Queries<T>::offset_of(group);
      Product::template multiply<Groups>(keys, queries.pairs(), offset, [&](int tile, int side, const float* products) {
#pragma unroll
        for (int i = 0; i < kGroupSums; ++i) {
          sums.add(2 * tile + i / 2 % 2, products[i], weights[side][i / 4 * 2 + i % 2]);
        }
      });
      own_weights += Groups * 4 * kGroupHeads;
      group += Groups;
    } while (group < end);
    write(sums.own_score(keys));
  } while (group < queries.groups());
}

// One query token's scores of 8-bit operands, summed in full float32 precision. The 8-bit instruction's error is small
// beside a typical score, but a token that sees only a few keys may have no typical one.
template <class T>
__device__ __forceinline__ float precise_score(const Keys<T>& keys, const Queries<T>& queries, int first_group,
                                               int groups) {
  RowSums sums;
  LKV_KEEP_ROLLED
  for (uint32_t head = first_group * kGroupHeads; head < (first_group + groups) * kGroupHeads; head += 8) {
    const uint32_t group = head / kGroupHeads;
    const uint32_t row = head % kGroupHeads;
    float products[kTiles][4] = {};
#pragma unroll
    for (int quartet = 0; quartet < 8; ++quartet) {
      const uint2 columns = ptx::f16x4_from_e4m3x4(ptx::load_shared<uint32_t>(
          queries.place(group, row + lane_index() / 4, 16 * quartet + lane_index() % 4 * 4)));
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        // Pinned, so that the conversions aren't all moved out of the loop, where they would need registers.
        const uint32_t* bytes = &keys.operands[tile][quartet / 2][quartet % 2 * 2];
        const uint2 upper = Keys<T>::as_fp16(pinned(bytes[0]));
        const uint2 lower = Keys<T>::as_fp16(pinned(bytes[1]));
        ptx::mma<Element::kF16>(products[tile], {upper.x, lower.x, upper.y, lower.y}, {columns.x, columns.y});
      }
    }
    const auto weights = ptx::load_shared<float2>(queries.weight_of(group, row + lane_index() % 4 * 2));
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) sums.add(i / 2, products[i / 4][i % 4], i % 2 == 0 ? weights.x : weights.y);
  }
  return sums.own_score(keys);
}

}  // namespace lkv::cuda::indexer
