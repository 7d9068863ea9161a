// Finds the fp8 scale of some rows.
#include "cuda/ops/ops.hpp"
#include "cuda/ops/row_launch.cuh"
#include "cuda/workspace/workspace.hpp"

namespace lkv::cuda {
namespace {

// It lies in a workspace's counters, so it starts as zeros and must end so.
struct Peaks {
  uint32_t highest;
  uint32_t inverted_lowest;
};

// A warp takes a row at a time.
__global__ __launch_bounds__(kMaxRowThreads) void find_peaks(const __grid_constant__ SourceRows rows, Peaks* all) {
  ptx::pdl_wait();
  Peaks mine{};
  for (int64_t row = blockIdx.x * gpu::kMaxRowWaves + Warp::index(); row < rows.count;
       row += gridDim.x * gpu::kMaxRowWaves) {
    const uint32_t peak = gpu::row_peak<Warp>(rows, row, kInfinityBits);
    if (peak != 0) mine = {max(mine.highest, peak), max(mine.inverted_lowest, ~peak)};
  }
  if (lane_index() != 0) return;
  atomicMax(&all->highest, mine.highest);
  atomicMax(&all->inverted_lowest, mine.inverted_lowest);
}

__global__ void peaks_to_scale(Peaks* peaks, float* scale) {
  ptx::pdl_wait();
  *scale = fp8_tensor_scale(peaks->highest, ~peaks->inverted_lowest);
  *peaks = {};
}

}  // namespace

void launch_fp8_scale(const SourceRows& rows, float* scale, const DeviceInfo& device, cudaStream_t stream) {
  const int64_t blocks = clamp<int64_t>(rows.count / gpu::kMaxRowWaves, 1, int64_t{kBlocksPerSm} * device.sm_count / 4);
  with_own_workspace(kCounterBytes, device, stream, [&](void* workspace) {
    auto* peaks = static_cast<Peaks*>(workspace);
    launch<find_peaks>({dim3(static_cast<uint32_t>(blocks)), dim3(kMaxRowThreads)}, device, stream, rows, peaks);
    launch<peaks_to_scale>({dim3(1), dim3(1)}, device, stream, peaks, scale);
  });
}

}  // namespace lkv::cuda
