// The kernels that dequantize any format to bf16, and take a window and a second cache, as the host sees them.
#pragma once

#include "core/schedule/trimmed_schedule.hpp"
#include "cuda/decode/kernel_inputs.hpp"

namespace lkv::cuda::general {

// A product's query rows. An fp16 query over a quantized cache takes two bf16 terms, each with half of them.
constexpr int kRows = 16;

inline int32_t block_rows(const DecodeJob& job) { return gpu::splits_query(job) ? kRows / 2 : kRows; }

struct Arguments {
  Call calls[2];  // for the first cache and for the second. They have the same schedule and workspace
  TrimmedSchedule schedule;

  // `call` has the lists of both caches.
  Arguments(const DecodeJob& job, const Call& call) : calls{call, call}, schedule(call.schedule, job) {
    if (job.extra) calls[1] = gpu::describe_call(*job.extra, call.schedule, 0, call.counters);
    if (job.extra || job.problem.window != 0) calls[0].row_lengths = nullptr;
    calls[0].has_lengths |= calls[1].has_lengths;
  }
};

// Why the Hopper kernel can't take this call, or null.
const char* hopper_obstacle(const DecodeJob& job);

void launch_on_hopper(const DecodeJob& job, const Call& call, const DeviceInfo& device, cudaStream_t stream);
void launch_portable(const DecodeJob& job, const Call& call, const DeviceInfo& device, cudaStream_t stream);

}  // namespace lkv::cuda::general
