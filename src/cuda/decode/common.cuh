// The parts of src/gpu that all three decode kernels use, for a warp.
#pragma once

#include "cuda/decode/kernel_inputs.hpp"
#include "cuda/decode/tile.cuh"
#include "cuda/dequant/query.cuh"
#include "cuda/warp.cuh"
#include "gpu/combine.cuh"

namespace lkv::cuda {

using gpu::Columns;
using gpu::kLn2;
using gpu::kLog2E;
using gpu::kNoScore;
using gpu::locate;
using gpu::Lookup;
using gpu::QueryRow;
using gpu::TokenPlace;
using gpu::write_lse;
using RowTotal = gpu::RowTotal<Warp>;

}  // namespace lkv::cuda
