// What every CUDA decode kernel is given, and the rows that they read.
#pragma once

#include "cuda/device.hpp"
#include "gpu/call.hpp"
#include "gpu/shapes.hpp"

namespace lkv::cuda {

using gpu::Call;
using gpu::kCounterStride;
using gpu::kPacketColumns;
using gpu::PartialLayout;
using gpu::takes_256_columns;

}  // namespace lkv::cuda
