// The Hopper kernel for calls whose shapes bound their lengths, as the host sees it.
#pragma once

#include <array>
#include <string>

#include "cuda/decode/kernel_inputs.hpp"

namespace lkv::cuda::cluster {

constexpr int kStepTokens = 32;
constexpr int kGroup = 8;  // a product's fragment has two groups of tokens, and one of query rows
constexpr int kTeams = 2;
constexpr int kSlabs = 8;  // of 64 latent columns
constexpr int kMaxBlocks = 16;
constexpr int kMergeDepth = 4;  // the partial results that one lane adds up

// How a call is shared out. Each block of query rows of each job has a cluster, whose teams take the job's steps in
// turn.
struct Division {
  int32_t rows = 0;  // 8 or 16
  int32_t row_blocks = 0;
  int32_t jobs = 0;
  int32_t blocks = 0;      // of a cluster
  int32_t team_steps = 0;  // at most
};

// An int32 or int64 array with a row for each job. Strides count bytes.
struct JobRows {
  const uint8_t* base = nullptr;
  uint32_t request_stride = 0;
  uint32_t token_stride = 0;
  uint32_t element_bytes = 4;
};

// A Plane whose strides fit 32 bits.
struct ShortPlane {
  const uint8_t* base = nullptr;
  uint32_t page_stride = 0;
  uint32_t row_stride = 0;
};

// One cache, and the lists of its tokens. All 16 warps of a block run whatever reads this, so the host reduces dense
// and sparse calls to one form that takes no branch: a token is in row `entry % page_entries + token % entry_tokens` of
// page `entry / page_entries`.
struct Source {
  JobRows table;
  JobRows lengths;       // null: every list is full
  int32_t capacity = 0;  // of a list, in tokens
  int32_t entry_tokens = 1;
  Divider by_entry_tokens;
  int32_t page_entries = 1;
  Divider by_page_entries;
  uint32_t entries = 0;     // that the cache has
  int32_t least_entry = 0;  // those below it are skipped
  Format format = Format::kBf16;
  ShortPlane latent;
  ShortPlane rope;
  ShortPlane scales;
};

struct Arguments {
  int32_t blocks = 0;
  int32_t second_step = INT32_MAX;  // the first one of the second cache
  int32_t request_jobs = 1;
  Divider by_request_jobs;
  int32_t block_strips = 0;  // that a block merges. A strip is a slab of one row
  Divider by_block_strips;
  int32_t merge_lane_bits = 0;  // the log2 of how many lanes merge a packet together
  Source sources[2];
};

// Why the kernel can't take this call, or null.
const char* obstacle(const DecodeJob& job);

// These problems have the lists of both caches, as does that of `call`.
const char* disadvantage(const Problem& problem, const DeviceInfo& device);  // why another kernel is faster, or null
std::string describe(const Problem& problem, const DeviceInfo& device);
void launch(const DecodeJob& job, const Call& call, const DeviceInfo& device, cudaStream_t stream);

// A kernel reads either format, from one cache or, in formats of DeepSeek V4's widths, from two.
constexpr int caches_of(const FormatRow& format) { return format.has_fixed_widths() && format.fixed.rope == 0 ? 2 : 1; }

using Launch = void(const Division& division, const Arguments& arguments, const Call& call, const DeviceInfo& device,
                    cudaStream_t stream);
template <Format First, Format Second>
Launch launch_formats;

// How many clusters of each size the current device holds at once.
using Residency = std::array<int32_t, kMaxBlocks + 1>;
Residency find_residency(const DeviceInfo& device);

// A stream of a green context has only some of the SMs, and may refuse clusters that the device would hold.
int32_t largest_cluster(cudaStream_t stream);

}  // namespace lkv::cuda::cluster
