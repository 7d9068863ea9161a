// The Hopper kernel for few query rows, as the host sees it.
#pragma once

#include "cuda/decode/call.hpp"
#include "cuda/device.hpp"

namespace lkv::cuda::narrow {

constexpr int kSharedBytes = 227 * 1024;

// How rows get from the cache into a stage.
struct RowCopy {
  int32_t latent_bytes;   // that one row's copy takes
  int32_t latent_stride;  // in the stage. If it is larger, rows lie in pairs, and the gap follows each pair
  int32_t rope_offset;
  int32_t rope_stride;
  bool joined;            // a row's rope part follows its latent part, so one copy takes both
  bool runs;              // a page's rows lie back to back, so one copy takes several
  int32_t run_limit = 0;  // the rows that follow one at offset 0. Pages of one token that are in order count as one
  int32_t ring_rows = 0;
  int32_t run_tokens = 0;    // a power of two: so many lie together in the stage
  bool whole_tiles = false;  // a full tile is one run, whose scales can be read by words
  int32_t row_bytes = 0;
  uint32_t quad_rows = 0;  // a nibble for each quad of a score warp: which of eight rows it takes

  [[nodiscard]] LKV_SHARED int32_t latent_offset(int32_t row) const {
    return (row & ~1) * latent_stride + (row & 1) * latent_bytes;
  }
};

// A block takes 16 query rows, or in the common formats 32 of 512 columns.
constexpr bool takes_32_rows(Format format) { return format != Format::kFp8DsMla && format != Format::kMxfp4Rope16; }

// Each is compiled in a file of its own.
template <class CacheFormat>
void launch(const Call& call, const DeviceInfo& device, cudaStream_t stream);

}  // namespace lkv::cuda::narrow
