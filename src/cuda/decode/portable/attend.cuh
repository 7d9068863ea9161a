// The workers' main loop.
#pragma once

#include "cuda/decode/portable/finish.cuh"
#include "cuda/decode/portable/products.cuh"

namespace lkv::cuda::portable {

template <class T>
class Attention {
 public:
  __device__ Attention(const Call& call, typename T::Shared& shared, int warp)
      : call_(call), shared_(shared), warp_(warp) {}

  __device__ void run() {
    for_each_piece(shared_.plan, [&](const Assignment& assignment) {
      const Worker worker(warp_);
      Softmax<T> softmax(call_, shared_, assignment.piece, worker);
      const Query<T> query(call_, shared_, assignment.piece, worker);
      Products<T> products(shared_, worker);
      const Stretch stretch(assignment.piece);
      loaded_ = kept_address(&shared_.stages[0].loaded);
      LKV_KEEP_ROLLED
      for (int left = stretch.end - stretch.begin; left > 0; left -= kStageTokens) {
        attend(worker.crew, query, softmax, products);
      }
      finish<T>(call_, shared_, Worker(warp_), assignment, softmax, products.met_nan(), products.out);
    });
  }

 private:
  static constexpr uint32_t kStageBytes = sizeof(typename T::Stage);

  __device__ void attend(int crew, const Query<T>& query, Softmax<T>& softmax, Products<T>& products) {
    const uint32_t stage = stage_.index;
    const uint32_t drained = kDrainedBarrier + stage / kStageBytes;
    ptx::mbarrier_wait(loaded_ + stage, stage_.lap);
    const float2 bias = softmax.next_bias(stage);
    products.score(query, stage);
    if constexpr (!T::kFloatScales) ptx::barrier_arrive(drained, kDrainedThreads);
    ptx::barrier_sync(kCrewBarrier + crew, kCrewThreads);

    const bool row_shrinks = softmax.weigh(stage, bias);
    stage_.step(kStageBytes);
    products.transpose();
    const bool some_shrink = ptx::barrier_any(kCrewBarrier + crew, kCrewThreads, row_shrinks);

    products.take_weights();
    if constexpr (T::kFloatScales) ptx::barrier_arrive(drained, kDrainedThreads);  // its weights took their scales
    if (some_shrink) products.shrink_output(shared_.exchanges.of[crew]);
    products.add_values();
  }

  const Call& call_;
  typename T::Shared& shared_;
  int warp_;
  uint32_t loaded_ = 0;
  Cursor<T::kStages * kStageBytes> stage_;  // counts bytes
};

}  // namespace lkv::cuda::portable
