// The kernels that write and read whole rows of a cache.
#include "gpu/append.cuh"
#include "gpu/gather.cuh"
#include "hip/ops/arguments.hpp"
#include "hip/wave.cuh"

namespace lkv::hip {

LKV_KERNEL(kMaxRowThreads) lkv_append_rows(const gpu::AppendCall call) { gpu::append<Wave>(call); }

LKV_KERNEL(kMaxRowThreads) lkv_gather_rows(const gpu::GatherCall call) { gpu::gather<Wave>(call); }

// A block is one wave, and takes a row at a time.
LKV_KERNEL(kWaveThreads) lkv_find_peaks(const ScaleArguments call) {
  Peaks mine;
  for (int64_t row = Wave::block(); row < call.rows.count; row += call.blocks) {
    const uint32_t peak = gpu::row_peak<Wave>(call.rows, row, kInfinityBits);
    if (peak != 0) mine = {max(mine.highest, peak), max(mine.inverted_lowest, ~peak)};
  }
  if (Wave::lane() == 0) call.peaks[Wave::block()] = mine;
}

LKV_KERNEL(kWaveThreads) lkv_peaks_to_scale(const ScaleArguments call) {
  Peaks mine;
  for (int block = Wave::lane(); block < call.blocks; block += Wave::kLanes) {
    const Peaks theirs = call.peaks[block];
    mine = {max(mine.highest, theirs.highest), max(mine.inverted_lowest, theirs.inverted_lowest)};
  }
  const Peaks all{Wave::reduce_max(mine.highest), Wave::reduce_max(mine.inverted_lowest)};
  if (Wave::lane() == 0) *call.scale = tensor_scale_for(call.codec, all.highest, ~all.inverted_lowest);
}

}  // namespace lkv::hip
