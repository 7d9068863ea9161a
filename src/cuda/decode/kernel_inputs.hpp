// What every CUDA decode kernel is given, and the rows that they read.
#pragma once

#include "cuda/device.hpp"
#include "gpu/call.hpp"

namespace lkv::cuda {

using gpu::Call;
using gpu::kCounterStride;
using gpu::kPacketColumns;
using gpu::PartialLayout;

// A row's float scales are read as one vector of four, which is 512 columns.
constexpr bool takes_256_columns(const FormatRow& format) { return format.latent.scale != ScaleKind::kFloatBlocks; }

}  // namespace lkv::cuda
