// The parts of src/gpu that all decode kernels use, for a warp.
#pragma once

#include "cuda/decode/kernel_inputs.hpp"
#include "cuda/decode/tile.cuh"
#include "cuda/dequant/query.cuh"
#include "cuda/warp.cuh"
#include "gpu/combine.cuh"
#include "gpu/idle_rows.cuh"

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

// A quad is four neighbouring lanes, which share a row of a matrix fragment.
__device__ __forceinline__ int quad_index() { return lane_index() / 4; }
__device__ __forceinline__ int quad_lane() { return lane_index() % 4; }

}  // namespace lkv::cuda
