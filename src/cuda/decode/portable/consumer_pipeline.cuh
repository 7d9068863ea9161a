// How the score warps and the value warps keep in step.
#pragma once

#include "cuda/decode/portable/tiles.cuh"

namespace lkv::cuda::portable {

// A turn is one hand-over from a score group to the value warps. There is one for each stage, with its weights, and
// one at the end of a work item, with the factors that normalize the output. Two score groups take alternate turns
// (ping-pong). Every consumer counts all turns, since the count gives the barrier to use and its phase.
template <class T>
class ConsumerPipeline {
 public:
  [[nodiscard]] __device__ const PipelineState<kStages<T>>& stage() const { return stage_; }

  // The score group whose turn it is.
  [[nodiscard]] __device__ uint32_t score_group() const { return turn_ % T::kScoreGroups; }

  // Waits until a score warp may overwrite its partial scores. The group's warps have all read those of its previous
  // turn once they have committed that turn's weights.
  __device__ void acquire_scores(SharedStorage<T>& shared) const {
    wait(shared.weights_full[score_group()], (turn_ / T::kScoreGroups % 2) ^ 1);
  }

  // A score warp waits until the value warps have released the previous turn's weights, and then commits new ones.
  __device__ void acquire_weights(SharedStorage<T>& shared) const {
    wait(shared.weights_empty[(turn_ - 1) % T::kScoreGroups], (turn_ - 1) / T::kScoreGroups % 2);
  }
  __device__ void commit_weights(SharedStorage<T>& shared) const { signal(shared.weights_full[score_group()]); }

  // A value warp waits for this turn's weights, and releases them once they are in its registers.
  __device__ void wait_for_weights(SharedStorage<T>& shared) const {
    wait(shared.weights_full[score_group()], turn_ / T::kScoreGroups % 2);
  }
  __device__ void release_weights(SharedStorage<T>& shared) const { signal(shared.weights_empty[score_group()]); }

  __device__ void next_turn() { ++turn_; }

  // Calls work(first token) at each stage of the work item.
  template <class Work>
  __device__ void for_each_stage(const WorkItem& item, Work work) {
    const TokenRange range(item);
    LKV_KEEP_ROLLED
    for (int token = range.begin; token < range.end; token += T::kStageTokens) {
      work(token);
      stage_.step();
      next_turn();
    }
  }

  // The same, but only at the stages of one score group. Stepping over the others is faster than testing each.
  template <class Work>
  __device__ void for_each_stage(const WorkItem& item, uint32_t own_group, Work work) {
    const TokenRange range(item);
    int token = range.begin;
    const auto skip = [&](int stages) {
      stage_.step(stages);
      turn_ += stages;
      token += stages * T::kStageTokens;
    };
    if (score_group() != own_group && token < range.end) skip(1);
    LKV_KEEP_ROLLED
    while (token < range.end) {
      work(token);
      skip(token + T::kStageTokens < range.end ? T::kScoreGroups : 1);
    }
  }

 private:
  PipelineState<kStages<T>> stage_;
  uint32_t turn_ = 0;
};

}  // namespace lkv::cuda::portable
