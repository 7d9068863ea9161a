// A pass's query tokens in shared memory, as the right operand of the products.
#pragma once

#include "cuda/index/keys.cuh"

namespace lkv::cuda::indexer {

// A group is a row of 128 bytes for each head, under the 128-byte swizzle. In fp16, a second such half follows.
constexpr int kHalfBytes = kGroupHeads * 128;

// Where a group keeps the byte at `offset` of a head's operands.
__device__ __forceinline__ uint32_t place_in_group(uint32_t head, uint32_t offset) {
  return offset / 128 * kHalfBytes + ptx::swizzled(head * 128 + offset % 128, ptx::Swizzle::k128);
}

// Eight lanes share a head, and each has 16 of its columns. Heads past the last have zeros and no weight.
template <class T>
class Queries {
 public:
  __device__ Queries(const ScoreArguments& arguments, const WorkItem& item, uint32_t groups, uint32_t weights)
      : arguments_(arguments), item_(item), groups_(groups), weights_(weights) {}

  // Starts copying the heads as they are stored, each into the place of its operands.
  __device__ void copy() const {
    const IndexJob& job = arguments_.index.job;
    const Problem& problem = job.problem;
    const bool is_wide = !T::kFp8 && problem.q_type == Scalar::kBf16;
    each_head([&](int group, int row) {
      const int token = arguments_.by_token_groups(group);
      const int head = (group - token * arguments_.token_groups) * kGroupHeads + row;
      const int number = item_.job.queries.first_token + item_.tokens.begin + token;
      if (head < problem.heads) {
        const uint8_t* from = problem.q_latent.row(item_.job.request, number, head) + piece() * (is_wide ? 32 : 16);
        ptx::copy_async_cached(own_piece(group, row), from);
        if (is_wide) ptx::copy_async_cached(own_piece(group, row) + kHalfBytes, from + 16);
        if (piece() == 0) ptx::copy_async_word(weight_of(group, row), job.weights.row(item_.job.request, number, head));
      } else {
        ptx::store_shared(own_piece(group, row), uint4{});
        if (is_wide) ptx::store_shared(own_piece(group, row) + kHalfBytes, uint4{});
        if (piece() == 0) ptx::store_shared(weight_of(group, row), 0.0F);
      }
    });
  }

  // Once this thread's copies have landed, gives them the type and the order of the keys' operands.
  __device__ void convert() const {
    if constexpr (!T::kFp8) {
      each_head([&](int group, int row) { convert_to_fp16(group, row); });
    } else if constexpr (T::kIsMxfp4) {
      each_head([&](int group, int row) {
        const auto codes = ptx::load_shared<uint4>(own_piece(group, row));
        const uint32_t quartets[4] = {codes.x, codes.y, codes.z, codes.w};
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint2 holder = Keys<T>::holder_of(4 * piece() + i);
          ptx::store_shared(place(group, row, 16 * holder.x + 4 * holder.y), quartets[i]);
        }
      });
    }
  }

 private:
  __device__ static uint32_t piece() { return threadIdx.x % 8; }

  template <class Work>
  __device__ void each_head(Work work) const {
    const int heads = (item_.tokens.end - item_.tokens.begin) * arguments_.token_groups * kGroupHeads;
    LKV_KEEP_ROLLED
    for (uint32_t i = threadIdx.x / 8; i < heads; i += T::kThreads / 8) work(i / kGroupHeads, i % kGroupHeads);
  }

  [[nodiscard]] __device__ uint32_t place(int group, int row, uint32_t offset) const {
    return groups_ + group * T::kGroupBytes + place_in_group(row, offset);
  }
  [[nodiscard]] __device__ uint32_t own_piece(int group, int row) const { return place(group, row, 16 * piece()); }

  // A lane's sums are of heads 8 i + 2 c and the next, so those eight weights lie together.
  [[nodiscard]] __device__ uint32_t weight_of(int group, int row) const {
    return weights_ + group * T::kWeightBytes + 4 * (row % 8 / 2 * 8 + row / 8 * 2 + row % 2);
  }

  __device__ void convert_to_fp16(int group, int row) const {
    const auto first = ptx::load_shared<uint4>(own_piece(group, row));
    uint32_t pairs[8] = {first.x, first.y, first.z, first.w};
    if (arguments_.index.job.problem.q_type == Scalar::kBf16) {
      const auto second = ptx::load_shared<uint4>(own_piece(group, row) + kHalfBytes);
      pairs[4] = second.x, pairs[5] = second.y, pairs[6] = second.z, pairs[7] = second.w;
      const float scale = fit_to_fp16(pairs);
      if (piece() == 0)
        ptx::store_shared(weight_of(group, row), scale * ptx::load_shared<float>(weight_of(group, row)));
    } else {
#pragma unroll
      for (int i = 3; i >= 0; --i) {
        const uint2 four = ptx::f16x4_from_e4m3x4(pairs[i]);
        pairs[2 * i] = four.x, pairs[2 * i + 1] = four.y;
      }
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint2 holder = Keys<T>::holder_of(4 * piece() + i / 2);
      ptx::store_shared(place(group, row, 32 * holder.x + 16 * (i % 2) + 4 * holder.y), pairs[i]);
    }
  }

  // Turns bf16 into fp16, under a power of two that takes the head's largest value near the top of that range.
  __device__ static float fit_to_fp16(uint32_t (&pairs)[8]) {
    uint32_t largest = 0;
#pragma unroll
    for (const uint32_t pair : pairs) largest = __vmaxu2(largest, pair & 0x7fff7fffU);
    largest = max(largest, largest << 16);
#pragma unroll
    for (int bit = 1; bit < 8; bit *= 2) largest = max(largest, __shfl_xor_sync(kAllLanes, largest, bit));
    const int exponent = max(static_cast<int>(largest >> 23) - 127 - 14, -126);
    const float inverse = power_of_two(-exponent);
#pragma unroll
    for (uint32_t& pair : pairs) {
      const float2 values = ptx::floats_from_bf16x2(pair);
      pair = ptx::f16x2_from_floats(values.x * inverse, values.y * inverse);
    }
    return power_of_two(exponent);
  }

  const ScoreArguments& arguments_;
  const WorkItem& item_;
  uint32_t groups_;
  uint32_t weights_;
};

}  // namespace lkv::cuda::indexer
