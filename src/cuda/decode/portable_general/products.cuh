// The two products with the matrix instructions that every GPU since Ampere has. Each warp does by mma.sync what wgmma
// would do for it.
#pragma once

#include "cuda/decode/general/tiles.cuh"
#include "cuda/dequant/dispatch.hpp"
#include "cuda/ptx/matrix.cuh"

namespace lkv::cuda::general {

class MmaProducts {
 public:
  template <Format Id>
  static constexpr bool kReads = is_readable(format_row(Id));

  // For ldmatrix, lane 8 i + r gives the address of row r of matrix i.
  __device__ MmaProducts(const Shared& shared, const ValueTile& tile, int team, int warp) {
    const int lane = lane_index();
    const int row = lane / 16 * 8 + lane % 8;
    const SharedTile<ValueSlabs> values(tile);
    query_ = SharedTile<QuerySlabs>(shared.query).at(0, row, lane / 8 % 2);
    own_word_ = values.at(0, warp * kWarpTokens + quad_index()) + 4 * quad_lane();
    values_ = values.from(0, row, 2 * warp + lane / 8 % 2);
    weights_ = SharedTile<WeightMatrices>(shared.weights[team]).from(lane / 8 % 2, lane / 16, lane % 8 * 16);
  }

  __device__ static void publish_stores() {}

  // Has a value worked out here. ptxas would put it off until it is used, and spill to keep all that it depends on.
  __device__ static void settle(uint32_t& value) {
    value = pinned(value);
    __syncwarp();
  }

  __device__ __forceinline__ void store_values(int slab, int step, const StepOperand& values) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ptx::store_shared(later_chunk(own_word_, 2 * step + i / 2) + ValueSlabs::offset(slab, i % 2 * 8), values[i]);
    }
  }

  template <Element Type>
  __device__ __forceinline__ void start_scores(int slab, const SlabSteps& keys, bool add, Scores& sums) const {
#pragma unroll
    for (float& sum : sums) sum = add ? sum : 0;
#pragma unroll
    for (int i = 0; i < kSlabSteps; ++i) {
      StepOperand query;
      ptx::ldmatrix(query, later_chunk(query_, 2 * i) + QuerySlabs::offset(slab));
      multiply<Type>(keys[i], query, sums);
    }
  }

  __device__ __forceinline__ void add_output(Output& out) const {
#pragma unroll
    for (int step = 0; step < kSlabSteps; ++step) {
      StepOperand weights;
      ptx::ldmatrix_transposed(weights, weights_.at(2 * step, 0, 0));
#pragma unroll
      for (int slab = 0; slab < kLatentSlabs; ++slab) {
        StepOperand values;
        ptx::ldmatrix_transposed(values, values_.at(slab, step * kWarpTokens));
        multiply<Element::kBf16>(values, weights, out[slab]);
      }
    }
  }

  __device__ static void wait_for_scores(Scores& /*sums*/) {}

 private:
  // `right` has the first eight query rows, and then the others.
  template <Element Type>
  __device__ static void multiply(const StepOperand& left, const StepOperand& right, Scores& sums) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      ptx::mma<Type>(*reinterpret_cast<float (*)[4]>(sums + 4 * i), left, {right[2 * i], right[2 * i + 1]});
    }
  }

  uint32_t query_;
  uint32_t own_word_;
  SharedTile<ValueSlabs> values_;
  SharedTile<WeightMatrices> weights_;
};

}  // namespace lkv::cuda::general
