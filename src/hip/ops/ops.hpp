// The kernels other than decode. `device` is the current one.
#pragma once

#include "core/jobs.hpp"
#include "hip/runtime/device.hpp"

namespace lkv::hip {

void launch_append(const AppendJob& job, const DeviceInfo& device, Stream stream);
void launch_fp8_scale(const SourceRows& rows, Codec codec, float* scale, const DeviceInfo& device, Stream stream);
void launch_dequantize(const DequantizeJob& job, const DeviceInfo& device, Stream stream);
void launch_gather(const GatherJob& job, const DeviceInfo& device, Stream stream);
void launch_merge(const MergeJob& job, const DeviceInfo& device, Stream stream);

}  // namespace lkv::hip
