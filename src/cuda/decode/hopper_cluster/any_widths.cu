#include "cuda/decode/hopper_cluster/kernel.cuh"

namespace lkv::cuda::cluster {

template Launch launch_formats<Format::kBf16, Format::kBf16>;
template Launch launch_formats<Format::kFp8, Format::kFp8>;
template Launch launch_formats<Format::kMxfp4, Format::kMxfp4>;
template Launch launch_formats<Format::kMxfp4Rope16, Format::kMxfp4Rope16>;
template Launch launch_formats<Format::kMxfp4Block16, Format::kMxfp4Block16>;

namespace {

// Every instance takes a whole SM, so one answers for all.
using T = Traits<Format::kBf16, Format::kBf16, 2 * kGroup>;
const void* const kKernel = reinterpret_cast<const void*>(decode<T>);

}  // namespace

Residency find_residency(const DeviceInfo& device) {
  const RelaxedCapture relaxed;
  prepare_kernel(kKernel, shape_of<T>({.blocks = 1}), device);
  Residency residency{};
  for (int blocks = 1; blocks <= kMaxBlocks; ++blocks) {
    const LaunchShape shape = shape_of<T>({.row_blocks = 1, .jobs = 1, .blocks = blocks});
    cudaLaunchAttribute cluster = cluster_attribute(blocks);
    const cudaLaunchConfig_t config{shape.blocks, shape.threads, shape.shared_bytes, nullptr, &cluster, 1};
    check(cudaOccupancyMaxActiveClusters(&residency[blocks], kKernel, &config), "count the clusters that fit");
  }
  return residency;
}

int32_t largest_cluster(cudaStream_t stream) {
  const cudaLaunchConfig_t config{dim3(kMaxBlocks), dim3(kThreads), sizeof(T::Shared), stream, nullptr, 0};
  int blocks = 0;
  check(cudaOccupancyMaxPotentialClusterSize(&blocks, kKernel, &config), "find the largest cluster");
  return clamp(blocks, 1, kMaxBlocks);
}

}  // namespace lkv::cuda::cluster
