// The Hopper kernel's two products, by wgmma.
#pragma once

#include "cuda/decode/hopper_general/stages.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace lkv::cuda::general {

// For caches in those formats, or without any, in all that are staged.
template <Format... Ids>
class WgmmaProducts {
 public:
  template <Format Id>
  static constexpr bool kReads = sizeof...(Ids) == 0 ? is_staged(format_row(Id)) : ((Id == Ids) || ...);

  __device__ WgmmaProducts(const HopperShared& shared, int team, int warp)
      : query_(descriptor_of(shared.query, 16, kAtomBytes, ptx::Swizzle::k128)),
        values_(descriptor_of(shared.values[team], 16, kAtomBytes, ptx::Swizzle::k128)),
        weights_(descriptor_of(shared.weights[team], WeightMatrices::offset(1, 0, 0), WeightMatrices::offset(0, 1, 0),
                               ptx::Swizzle::kNone)),
        own_line_(SharedTile<ValueSlabs>(shared.values[team])
                      .at(0, warp * kWarpTokens + lane_index() % kWarpTokens, lane_index() / kWarpTokens)) {}

  __device__ static void publish_stores() { ptx::async_proxy_fence(); }
  __device__ static void settle(uint32_t& /*value*/) {}

  __device__ __forceinline__ void store_values(int slab, int step, const StepOperand& values) const {
    ptx::stmatrix(later_chunk(own_line_, 2 * step) + ValueSlabs::offset(slab), values);
  }

  // sums[token, row] += keys . query. A step's operands stay in their registers until it completes, so only two groups
  // of two are in flight.
  template <Element Type>
  __device__ __forceinline__ void start_scores(int slab, SlabSteps& keys, bool add, Scores& sums) const {
#pragma unroll
    for (int first = 0; first < kSlabSteps; first += 2) {
      ptx::pin(keys[first]);
      ptx::pin(keys[first + 1]);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = first; step < first + 2; ++step) {
        ptx::wgmma<Type>(sums, keys[step], query_ + QuerySlabs::offset(slab, 0, 2 * step), add || step > 0);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
    }
  }

  __device__ static void wait_for_scores(Scores& sums) {
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
  }

  // out[column, row] += values . weights
  __device__ __forceinline__ void add_output(Output& out) const {
    ptx::pin(out);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSlabSteps; ++step) {
#pragma unroll
      for (int slab = 0; slab < kLatentSlabs; ++slab) {
        ptx::wgmma_shared<Element::kBf16, ptx::Major::kMN, ptx::Major::kMN>(
            out[slab], values_ + ValueSlabs::offset(slab, step * kWarpTokens),
            weights_ + WeightMatrices::offset(2 * step, 0, 0), true);
      }
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(out);
  }

 private:
  // Both words are hidden from ptxas. If it knew one, it would take five instructions for each step, in place of one.
  __device__ static ptx::Descriptor descriptor_of(const void* tile, int leading, int stride, ptx::Swizzle swizzle) {
    const uint64_t known = ptx::descriptor(ptx::shared_address(tile), leading, stride, swizzle).base;
    return {Warp::shuffle(known + (uint64_t{threadIdx.x % 32} << 32), 0), 0};
  }

  ptx::Descriptor query_;
  ptx::Descriptor values_;
  ptx::Descriptor weights_;
  uint32_t own_line_;  // the address that this lane gives to stmatrix
};

}  // namespace lkv::cuda::general
