// The Hopper kernel for few query rows, as the host sees it.
#pragma once

#include "cuda/decode/kernel_inputs.hpp"

namespace lkv::cuda::narrow {

// A block takes 16 query rows, or 32 rows of 512 columns where the registers suffice. They do not with two codecs in a
// row, nor for an fp16 cache, which needs residuals as well as room for 16-bit codes.
constexpr bool takes_32_rows(const FormatRow& format) {
  return format.latent.codec == format.rope.codec && format.latent.codec != Codec::kFp16;
}

// Each format is instantiated in a file of its own, so that they compile in parallel.
template <Format Id>
void launch(const Call& call, const DeviceInfo& device, cudaStream_t stream);

}  // namespace lkv::cuda::narrow
