// The general kernel with the matrix instructions that every GPU since Ampere has. Each warp does by mma.sync what
// wgmma would do for it.
#include "cuda/decode/general/kernel.cuh"
#include "cuda/ptx/matrix.cuh"

namespace lkv::cuda::general {
namespace {

class MmaProducts {
 public:
  static constexpr int kRows = kFewRows;

  // For ldmatrix, lane 8 i + r gives the address of row r of matrix i.
  __device__ MmaProducts(const Shared<kRows>& shared, int team, int warp) {
    const int lane = lane_index();
    const int row = lane / 16 * 8 + lane % 8;
    const SharedTile<ValueSlabs> values(shared.values[team]);
    query_ = SharedTile<Slabs<kRows>>(shared.query).at(0, row, lane / 8 % 2);
    own_word_ = values.at(0, warp * kWarpTokens + quad_index()) + 4 * quad_lane();
    values_ = values.from(0, row, 2 * warp + lane / 8 % 2);
    weights_ = SharedTile<WeightMatrices<kRows>>(shared.weights[team]).from(lane / 8 % 2, lane / 16, lane % 8 * 16);
  }

  __device__ static void publish_stores() {}

  __device__ void store_values(int slab, int step, const StepOperand& values) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ptx::store_shared(later_chunk(own_word_, 2 * step + i / 2) + ValueSlabs::offset(slab, i % 2 * 8), values[i]);
    }
  }

  template <Element Type>
  __device__ void start_scores(int slab, int first_step, StepOperand (&keys)[2], bool add, Scores<kRows>& sums) const {
#pragma unroll
    for (float& sum : sums) sum = add ? sum : 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      StepOperand query;
      ptx::ldmatrix(query, later_chunk(query_, 2 * (first_step + i)) + Slabs<kRows>::offset(slab));
      multiply<Type>(keys[i], query, sums);
    }
  }

  __device__ void start_output(Output<kRows>& out) const {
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

  __device__ static void wait_for_scores(Scores<kRows>& /*sums*/) {}
  __device__ static void wait_for_output(Output<kRows>& /*out*/) {}

 private:
  // `right` has the first eight query rows, and then the others.
  template <Element Type>
  __device__ static void multiply(const StepOperand& left, const StepOperand& right, Scores<kRows>& sums) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      ptx::mma<Type>(*reinterpret_cast<float(*)[4]>(sums + 4 * i), left, {right[2 * i], right[2 * i + 1]});
    }
  }

  uint32_t query_;
  uint32_t own_word_;
  SharedTile<ValueSlabs> values_;
  SharedTile<WeightMatrices<kRows>> weights_;
};

}  // namespace

void launch_portable(const Arguments& arguments, const DeviceInfo& device, cudaStream_t stream) {
  launch<MmaProducts>(arguments, device, stream);
}

}  // namespace lkv::cuda::general
