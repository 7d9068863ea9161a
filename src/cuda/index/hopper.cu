// The scoring kernel on wgmma, whose 8-bit form takes an fp8 query at twice the rate.
#include "cuda/index/score.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace lkv::cuda::indexer {
namespace {

struct WarpgroupProduct {
  __device__ static void publish() { ptx::async_proxy_fence(); }

  // The second tile's product runs while the first one's sums are used.
  template <class T, class Use>
  __device__ static void multiply(Keys<T>& keys, uint32_t group, Use use) {
    const ptx::Descriptor heads = ptx::descriptor(group, 0, 1024, ptx::Swizzle::k128);
    float sums[kTiles][kTileSums];
    ptx::pin(keys.operands);
    ptx::wgmma_fence();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int step = 0; step < T::kDepthSteps; ++step) {
        const ptx::Descriptor columns = heads + (step / 4 * kHalfBytes + step % 4 * 32);
        if constexpr (T::kFp8) {
          ptx::wgmma_fp8<T::kKeyOperand>(sums[tile], keys.operands[tile][step], columns, step > 0);
        } else {
          ptx::wgmma<T::kKeyOperand>(sums[tile], keys.operands[tile][step], columns, step > 0);
        }
      }
      ptx::wgmma_commit();
    }
    ptx::wgmma_wait<1>();
    ptx::pin(sums[0]);
    use(0, sums[0]);
    ptx::wgmma_wait<0>();
    ptx::pin(sums[1]);
    use(1, sums[1]);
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
