// The kernels other than decode. `device` is the current one.
#pragma once

#include "core/jobs.hpp"
#include "cuda/device.hpp"

namespace lkv::cuda {

void launch_append(const AppendJob& job, const DeviceInfo& device, cudaStream_t stream);
void launch_fp8_scale(const SourceRows& rows, float* scale, const DeviceInfo& device, cudaStream_t stream);
void launch_dequantize(const DequantizeJob& job, const DeviceInfo& device, cudaStream_t stream);
void launch_gather(const GatherJob& job, const DeviceInfo& device, cudaStream_t stream);
void launch_merge(const MergeJob& job, const DeviceInfo& device, cudaStream_t stream);

}  // namespace lkv::cuda
