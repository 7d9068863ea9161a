// The Hopper kernel for many query rows, as the host sees it.
#pragma once

#include "cuda/decode/kernel_inputs.hpp"
#include "cuda/decode/tensor_maps.hpp"

namespace lkv::cuda::wide {

constexpr int kRows = 64;  // query rows that one block takes
constexpr int kLatent = 512;

// A query or a token is nine slabs of 64 values, of which the last is the rope part. Rows are loaded in groups of
// eight. tiles.cuh has the layout in shared memory.
constexpr int kSlabColumns = 64;
constexpr int kRopeSlab = kLatent / kSlabColumns;
constexpr int kSlabs = kRopeSlab + 1;

// Why the kernel can't take this call, or null.
const char* obstacle(const Problem& problem);

// Whether it may ask for a redo. range_checks.cuh has the reason.
inline bool may_need_redo(const Problem& problem) {
  return problem.q_type == Scalar::kFp16 && format_row(problem.cache.format).latent.has_block_scales();
}

// Each format is instantiated in a file of its own, so that they compile in parallel.
template <Format Id>
void launch(const Call& call, const DeviceInfo& device, cudaStream_t stream);

}  // namespace lkv::cuda::wide
