// A pass's query tokens in shared memory, as the right operand of the products.
#pragma once

#include "cuda/index/keys.cuh"

namespace lkv::cuda::indexer {

// A pair of groups is a row of 128 bytes for each head, under the 128-byte swizzle. In fp16, a second such half
// follows.
constexpr int kHalfBytes = kPairHeads * 128;

// Where a pair keeps the byte at `offset` of a head's operands.
__device__ __forceinline__ uint32_t place_in_pair(uint32_t head, uint32_t offset) {
  return offset / 128 * kHalfBytes + ptx::swizzled(head * 128 + offset % 128, ptx::Swizzle::k128);
}

// Eight lanes share a head, and each has 16 of its columns. Heads past a token's last have zeros and no weight.
template <class T>
class Queries {
 public:
  // `shared` is the address of the block's shared memory.
  __device__ Queries(const ScoreArguments& arguments, const WorkItem& item, uint32_t shared)
      : arguments_(arguments),
        item_(item),
        shared_(shared),
        groups_((item.tokens.end - item.tokens.begin) * arguments.token_groups) {}

  [[nodiscard]] __device__ int groups() const { return groups_; }

  [[nodiscard]] __device__ uint32_t pairs() const { return shared_ + SharedLayout<T>::kPairs; }
  __device__ static uint32_t offset_of(uint32_t group) {
    return group / 2 * T::kPairBytes + group % 2 * kGroupHeads * 128;
  }
  [[nodiscard]] __device__ uint32_t place(uint32_t group, uint32_t row, uint32_t offset) const {
    return pairs() + offset_of(group) + place_in_pair(row, offset);
  }

  // A lane's sums are of heads 8 i + 2 c and the next, so those eight weights lie together.
  [[nodiscard]] __device__ uint32_t weight_of(uint32_t group, uint32_t row) const {
    return shared_ + SharedLayout<T>::kWeights + 4 * (group * kGroupHeads + row % 8 / 2 * 8 + row / 8 * 2 + row % 2);
  }

  // Starts copying the heads as they are stored, each into the place of its operands.
  __device__ void copy() const {
    const IndexJob& job = arguments_.index.job;
    const Problem& problem = job.problem;
    const bool is_wide = !T::kFp8 && problem.q_type == Scalar::kBf16;
    const int first = item_.job.queries.first_token + item_.tokens.begin;
    const uint8_t* heads = problem.q_latent.row(item_.job.request, first, 0);
    const uint8_t* weights = job.weights.row(item_.job.request, first, 0);
    uint32_t first_head = 0;
    LKV_KEEP_ROLLED
    for (int group = 0; group < groups_; ++group) {
      each_row([&](uint32_t row) {
        const uint32_t head = first_head + row;
        const uint32_t to = place(group, row, 16 * piece());
        if (head < static_cast<uint32_t>(problem.heads)) {
          const uint8_t* from = heads + head * problem.q_latent.head_stride + piece() * (is_wide ? 32 : 16);
          ptx::copy_async_cached(to, from);
          if (is_wide) ptx::copy_async_cached(to + kHalfBytes, from + 16);
          if (piece() == 0) ptx::copy_async_word(weight_of(group, row), weights + head * sizeof(float));
        } else {
          ptx::store_shared(to, uint4{});
          if (is_wide) ptx::store_shared(to + kHalfBytes, uint4{});
          if (piece() == 0) ptx::store_shared(weight_of(group, row), 0.0F);
        }
      });
      first_head += kGroupHeads;
      if (first_head < static_cast<uint32_t>(problem.heads)) continue;
      first_head = 0;
      heads += problem.q_latent.token_stride;
      weights += job.weights.token_stride;
    }
  }

  // Once this thread's copies have landed, gives them the type and the order of the keys' operands.
  __device__ void convert() const {
    if constexpr (T::kIsMxfp4 || !T::kFp8) {
      LKV_KEEP_ROLLED
      for (int group = 0; group < groups_; ++group) {
        each_row([&](uint32_t row) { T::kFp8 ? reorder(group, row) : convert_to_fp16(group, row); });
      }
    }
  }

 private:
  __device__ static uint32_t piece() { return threadIdx.x % 8; }

  // This thread's heads of a group.
  template <class Work>
  __device__ static void each_row(Work work) {
    if (T::kThreads > 8 * kGroupHeads && threadIdx.x >= 8 * kGroupHeads) return;
#pragma unroll
    for (uint32_t first = 0; first < kGroupHeads; first += T::kThreads / 8) work(first + threadIdx.x / 8);
  }

  __device__ void reorder(uint32_t group, uint32_t row) const {
    const auto codes = ptx::load_shared<uint4>(place(group, row, 16 * piece()));
    const uint32_t quartets[4] = {codes.x, codes.y, codes.z, codes.w};
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint2 holder = Keys<T>::holder_of(4 * piece() + i);
      ptx::store_shared(place(group, row, 16 * holder.x + 4 * holder.y), quartets[i]);
    }
  }

  __device__ void convert_to_fp16(uint32_t group, uint32_t row) const {
    const auto first = ptx::load_shared<uint4>(place(group, row, 16 * piece()));
    uint32_t pairs[8] = {first.x, first.y, first.z, first.w};
    if (arguments_.index.job.problem.q_type == Scalar::kBf16) {
      const auto second = ptx::load_shared<uint4>(place(group, row, 16 * piece()) + kHalfBytes);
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
  uint32_t shared_;
  int groups_;
};

}  // namespace lkv::cuda::indexer
