// The scoring kernel on mma.sync, for Ampere and later.
#include "cuda/index/launch_scores.cuh"

namespace lkv::cuda::indexer {
namespace {

struct WarpProduct {
  static constexpr bool kHasUsualKernels = false;
  static constexpr bool kTakesPairs = false;

  __device__ static void publish() {}

  template <int Groups, class T, class Use>
  __device__ static void multiply(const Keys<T>& keys, uint32_t pairs, uint32_t offset, Use use) {
    static_assert(Groups == 1);
    constexpr int kEighths = kGroupHeads / 8;
    float sums[kTiles][kEighths][4] = {};
#pragma unroll
    for (int step = 0; step < T::kDepthSteps; step += 2) {
      const uint32_t first = pairs + offset + place_in_pair(lane_index() % 8, 32 * step + lane_index() / 8 * 16);
#pragma unroll
      for (int i = 0; i < kEighths; ++i) {
        uint32_t heads[4];
        ptx::ldmatrix(heads, first + i * 8 * 128);
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          ptx::mma<Element::kF16>(sums[tile][i], keys.operands[tile][step], {heads[0], heads[1]});
          ptx::mma<Element::kF16>(sums[tile][i], keys.operands[tile][step + 1], {heads[2], heads[3]});
        }
      }
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      float flat[kGroupSums];
#pragma unroll
      for (int i = 0; i < kGroupSums; ++i) flat[i] = sums[tile][i / 4][i % 4];
      use(tile, 0, flat);
    }
  }
};

}  // namespace

void launch_portable_scores(const IndexArguments& arguments, const DeviceInfo& device, cudaStream_t stream) {
  launch_scores_of_format<Instruction::kMmaFp16, WarpProduct>(arguments, device, stream);
}

}  // namespace lkv::cuda::indexer
