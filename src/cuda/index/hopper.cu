// The scoring kernel on wgmma, whose 8-bit form takes an fp8 query at twice the rate.
#include "cuda/index/launch_scores.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace lkv::cuda::indexer {
namespace {

struct WarpgroupProduct {
  static constexpr bool kHasUsualKernels = true;
  static constexpr bool kTakesPairs = true;

  __device__ static void publish() { ptx::async_proxy_fence(); }

  // There are registers for the sums of one tile with two groups, or of two tiles with one.
  template <int Groups, class T, class Use>
  __device__ static void multiply(Keys<T>& keys, uint32_t pairs, uint32_t offset, Use use) {
    ptx::Descriptor heads = ptx::descriptor(pairs, 0, 1024, ptx::Swizzle::k128);
    heads.base += offset / 16;
    float sums[kTiles][Groups * kGroupSums];
    const auto finish = [&](int tile) {
      ptx::pin(sums[tile]);
#pragma unroll
      for (int side = 0; side < Groups; ++side) use(tile, side, sums[tile] + side * kGroupSums);
    };
    start<T>(sums[0], keys.operands[0], heads);
    if constexpr (Groups == 1) {
      start<T>(sums[1], keys.operands[1], heads);
      ptx::wgmma_wait<1>();
      finish(0);
    } else {
      ptx::wgmma_wait<0>();
      finish(0);
      start<T>(sums[1], keys.operands[1], heads);
    }
    ptx::wgmma_wait<0>();
    finish(1);
  }

 private:
  template <class T, int Count>
  __device__ static void start(float (&sums)[Count], uint32_t (&tile)[T::kDepthSteps][4], ptx::Descriptor heads) {
    ptx::pin(tile);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < T::kDepthSteps; ++step) {
      const ptx::Descriptor columns = heads + (step / 4 * kHalfBytes + step % 4 * 32);
      if constexpr (T::kFp8) {
        ptx::wgmma_fp8<T::kKeyOperand>(sums, tile[step], columns, step > 0);
      } else {
        ptx::wgmma<T::kKeyOperand>(sums, tile[step], columns, step > 0);
      }
    }
    ptx::wgmma_commit();
  }
};

}  // namespace

void launch_hopper_scores(const IndexArguments& arguments, const DeviceInfo& device, cudaStream_t stream) {
  if (arguments.job.problem.q_type == Scalar::kE4m3) {
    launch_scores_of_format<Instruction::kWgmmaFp8, WarpgroupProduct>(arguments, device, stream);
  } else {
    launch_scores_of_format<Instruction::kWgmmaFp16, WarpgroupProduct>(arguments, device, stream);
  }
}

}  // namespace lkv::cuda::indexer
