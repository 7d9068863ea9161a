// The Hopper kernel for few query rows, as the host sees it.
#pragma once

#include "cuda/decode/call.hpp"
#include "cuda/device.hpp"

namespace lkv::cuda::narrow {

// A block takes 16 query rows, or in the common formats 32 of 512 columns.
constexpr bool takes_32_rows(Format format) {
  return format == Format::kBf16 || format == Format::kFp8 || format == Format::kMxfp4;
}

// Each is compiled in a file of its own.
template <class CacheFormat>
void launch(const Call& call, const DeviceInfo& device, cudaStream_t stream);

}  // namespace lkv::cuda::narrow
