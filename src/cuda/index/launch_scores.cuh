// Shapes a launch of the scoring kernel. Product::kHasUsualKernels says whether it has those of usual.cuh too.
#pragma once

#include "cuda/index/score.cuh"
#include "cuda/launch.hpp"

namespace lkv::cuda::indexer {

// The grid is as many blocks as are resident at once.
template <class T, class Product>
void launch_scores(const IndexArguments& index, const DeviceInfo& device, cudaStream_t stream) {
  const Problem& problem = index.job.problem;
  const int32_t groups = ceil_div(problem.heads, kGroupHeads);
  const int32_t tokens = max(problem.q_len, 1);
  const int32_t pass_tokens = ceil_div(tokens, ceil_div(tokens, max(T::kMostGroups / groups, 1)));

  constexpr size_t kReservedBytes = 1024;  // of shared memory, which the driver keeps for each block
  const size_t bytes = SharedLayout<T>::kPairs + ceil_div(pass_tokens * groups, 2) * T::kPairBytes;
  const auto fitting = static_cast<int>((device.shared_per_block + kReservedBytes) / (bytes + kReservedBytes));
  const int32_t blocks = device.sm_count * min(fitting, +T::kBlocksPerSm);
  const LaunchShape shape{dim3(blocks), dim3(T::kThreads), bytes};

  const Plane& codes = problem.cache.latent;
  const bool aligned = (reinterpret_cast<uintptr_t>(codes.base) | static_cast<uintptr_t>(codes.page_stride)) % 16 == 0;
  const bool has_all_tokens = index.tokens.end - index.tokens.begin == problem.q_tokens;
  const ScoreArguments arguments{.token_groups = groups,
                                 .pass_tokens = pass_tokens,
                                 .by_pass_tokens = Divider(pass_tokens),
                                 .by_blocks = Divider(blocks),
                                 .one_pass_each = has_all_tokens && !problem.qo_indptr && pass_tokens == problem.q_len,
                                 .in_runs = aligned && problem.cache.page_size % 8 == 0,
                                 .index = index};
  if constexpr (Product::kHasUsualKernels) {
    if (has_usual_addressing(problem) && arguments.one_pass_each && arguments.in_runs) {
      return launch<score_keys<T, Product, true>>(shape, device, stream, arguments);
    }
  }
  launch<score_keys<T, Product, false>>(shape, device, stream, arguments);
}

template <Instruction Kind, class Product>
void launch_scores_of_format(const IndexArguments& index, const DeviceInfo& device, cudaStream_t stream) {
  if (index.job.problem.cache.format == Format::kMxfp4Index) {
    launch_scores<Traits<Format::kMxfp4Index, Kind>, Product>(index, device, stream);
  } else {
    launch_scores<Traits<Format::kFp8Index, Kind>, Product>(index, device, stream);
  }
}

}  // namespace lkv::cuda::indexer
