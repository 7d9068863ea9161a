// What the kernels of this folder take.
#pragma once

#include <cstdint>

#include "core/jobs.hpp"
#include "gpu/merge_arguments.hpp"

namespace lkv::hip {

constexpr int kWaveThreads = 64;
constexpr int kMaxRowThreads = 4 * kWaveThreads;

// Of some rows' peaks. The lowest other than 0 is inverted, so that both are maxima and zeros stand for no rows.
struct Peaks {
  uint32_t highest = 0;
  uint32_t inverted_lowest = 0;
};

struct ScaleArguments {
  SourceRows rows;
  Peaks* peaks;  // one for each block of lkv_find_peaks
  float* scale;
  int32_t blocks;
  Codec codec;
};

struct ListArguments {
  gpu::PartList list;
  Partial* table;
};

}  // namespace lkv::hip
