// The kernel for every format and option, as the host sees it.
#pragma once

#include "core/schedule/trimmed_schedule.hpp"
#include "cuda/decode/kernel_inputs.hpp"

namespace lkv::cuda::general {

constexpr int kLeastCapability = 80;

// A product's query rows. Only Hopper's kernel has the larger size.
constexpr int kFewRows = 16;
constexpr int kManyRows = 32;

struct RowBytes {
  int32_t latent = 0;
  int32_t rope = 0;
  int32_t scales = 0;
};

struct Arguments {
  Call calls[2];  // for the first cache and for the second. They have the same schedule and workspace
  TrimmedSchedule schedule;
  RowBytes row_bytes[2] = {};
  int32_t teams = 0;          // as many as shared memory has room for
  bool splits_query = false;  // an fp16 query takes two bf16 terms, each with half of the product's rows
};

// Each size is instantiated in a file of its own, so that they compile in parallel.
template <int Rows>
void launch_on_hopper(const Arguments& arguments, const DeviceInfo& device, cudaStream_t stream);
void launch_portable(const Arguments& arguments, const DeviceInfo& device, cudaStream_t stream);

}  // namespace lkv::cuda::general
