// The general kernel's two products, by wgmma.
#pragma once

#include "cuda/decode/general/kernel.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace lkv::cuda::general {

template <int Rows>
class WgmmaProducts {
 public:
  static constexpr int kRows = Rows;

  __device__ WgmmaProducts(const Shared<Rows>& shared, int team, int warp)
      : query_(descriptor_of(shared.query, 16, kAtomBytes, ptx::Swizzle::k128)),
        values_(descriptor_of(shared.values[team], 16, kAtomBytes, ptx::Swizzle::k128)),
        weights_(descriptor_of(shared.weights[team], Weights::offset(1, 0, 0), Weights::offset(0, 1, 0), ptx::Swizzle::kNone)),
        own_line_(SharedTile<ValueSlabs>(shared.values[team])
                      .at(0, warp * kWarpTokens + lane_index() % kWarpTokens, lane_index() / kWarpTokens)) {}

  __device__ __forceinline__ static void publish_stores() { ptx::async_proxy_fence(); }

  __device__ __forceinline__ void store_values(int slab, int step, const StepOperand& values) const {
    ptx::stmatrix(later_chunk(own_line_, 2 * step) + ValueSlabs::offset(slab), values);
  }

  // sums[token, row] += keys . query, for two steps. The registers of the two before are free once it returns.
  template <Element Type>
  __device__ __forceinline__ void start_scores(int slab, int first_step, StepOperand (&keys)[2], bool add, Scores<Rows>& sums) const {
    ptx::pin(keys);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      ptx::wgmma<Type>(sums, keys[i], query_ + Slabs<Rows>::offset(slab, 0, 2 * (first_step + i)), add || i > 0);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
  }

  __device__ __forceinline__ static void wait_for_scores(Scores<Rows>& sums) {
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
  }

  // out[column, row] += values . weights
  __device__ __forceinline__ void start_output(Output<Rows>& out) const {
    ptx::pin(out);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSlabSteps; ++step) {
#pragma unroll
      for (int slab = 0; slab < kLatentSlabs; ++slab) {
        ptx::wgmma_shared<Element::kBf16, ptx::Major::kMN, ptx::Major::kMN>(
            out[slab], values_ + ValueSlabs::offset(slab, step * kWarpTokens), weights_ + Weights::offset(2 * step, 0, 0),
            true);
      }
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ static void wait_for_output(Output<Rows>& out) {
    ptx::wgmma_wait<0>();
    ptx::pin(out);
  }

 private:
  using Weights = WeightMatrices<Rows>;
  static constexpr int kAtomBytes = 8 * kLineBytes;

  // Both words are hidden from ptxas. If it knew one, it would take five instructions for each step, in place of one.
  __device__ __forceinline__ static ptx::Descriptor descriptor_of(const void* tile, int leading, int stride, ptx::Swizzle swizzle) {
    const uint64_t known = ptx::descriptor(ptx::shared_address(tile), leading, stride, swizzle).base;
    return {Warp::shuffle(known + (threadIdx.x % 32 * (uint64_t{1} << 32)), 0), 0};
  }

  ptx::Descriptor query_;
  ptx::Descriptor values_;
  ptx::Descriptor weights_;
  uint32_t own_line_;  // the address that this lane gives to stmatrix
};

template <int Rows>
void launch_on_hopper(const Arguments& arguments, const DeviceInfo& device, cudaStream_t stream) {
  launch<WgmmaProducts<Rows>>(arguments, device, stream);
}

}  // namespace lkv::cuda::general
