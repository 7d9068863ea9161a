// The Hopper kernel for many query rows, as the host sees it.
#pragma once

#include <cuda.h>

#include "cuda/decode/kernel_inputs.hpp"

namespace lkv::cuda::wide {

constexpr int kRows = 64;  // of a block
constexpr int kLatent = 512;

// A row of either operand is nine slabs of 64 values; the last is the rope part. Rows lie in groups of eight.
constexpr int kSlabColumns = 64;
constexpr int kRopeSlab = kLatent / kSlabColumns;
constexpr int kSlabs = kRopeSlab + 1;
constexpr int kGroupRows = 8;
constexpr int kLineBytes = 128;  // rows are copied in lines, each to its place in the 128-byte swizzle

// Why the kernel can't take this call, or null.
const char* obstacle(const Problem& problem);

// Tensor maps of the cache, whose box is a group of rows.
struct TensorMaps {
  CUtensorMap latent;
  CUtensorMap rope;
  bool usable = false;  // every group of a request's tokens lies in one box
  bool joined = false;  // the first map's box takes the rope part too, which only 16-bit values allow
};

TensorMaps tensor_maps_of(const Problem& problem);

// Each is compiled in a file of its own.
template <Format Id>
void launch(const Call& call, const DeviceInfo& device, cudaStream_t stream);

}  // namespace lkv::cuda::wide
