#include "hip/ops/ops.hpp"

#include "gpu/gather_call.hpp"
#include "hip/ops/arguments.hpp"
#include "hip/runtime/launch.hpp"
#include "hip/workspace/workspace.hpp"

namespace lkv::hip {
namespace {

// As many waves as a CU holds. Each block loops, so no grid limit bounds a call.
constexpr int64_t kBlocksPerCu = 32;

uint32_t blocks_for(int64_t rows, const DeviceInfo& device) {
  return static_cast<uint32_t>(clamp<int64_t>(rows, 1, kBlocksPerCu * device.cu_count));
}

// For a kernel that shares out rows as gpu/rows.cuh does: a lane takes eight values, and a wave one segment at most.
LaunchShape row_shape(int64_t rows, int32_t latent_dim, int32_t rope_dim, const DeviceInfo& device) {
  constexpr int32_t kWaveValues = 8 * kWaveThreads;
  const int32_t waves = ceil_div(latent_dim, kWaveValues) + ceil_div(rope_dim, kWaveValues);
  return {blocks_for(rows, device), static_cast<uint32_t>(clamp(waves * kWaveThreads, kWaveThreads, kMaxRowThreads))};
}

KernelName merge_kernel(Scalar type) {
  if (type == Scalar::kFp32) return {"ops/merge", "lkv_merge_fp32"};
  return {"ops/merge", type == Scalar::kFp16 ? "lkv_merge_fp16" : "lkv_merge_bf16"};
}

void launch_gather_rows(const gpu::GatherCall& call, const DeviceInfo& device, Stream stream) {
  const uint32_t blocks =
      blocks_for(ceil_div<int64_t>(call.tasks(kWaveThreads), kMaxRowThreads / kWaveThreads), device);
  launch({"ops/cache_rows", "lkv_gather_rows"}, {blocks, kMaxRowThreads}, device, stream, call);
}

}  // namespace

void launch_append(const AppendJob& job, const DeviceInfo& device, Stream stream) {
  launch({"ops/cache_rows", "lkv_append_rows"},
         row_shape(job.rows.count, job.rows.latent_dim, job.rows.rope_dim, device), device, stream,
         gpu::AppendCall(job));
}

void launch_fp8_scale(const SourceRows& rows, Codec codec, float* scale, const DeviceInfo& device, Stream stream) {
  const uint32_t blocks = blocks_for(rows.count, device);
  with_own_workspace(blocks * sizeof(Peaks), device, stream, [&](void* workspace) {
    const ScaleArguments arguments{rows, static_cast<Peaks*>(workspace), scale, static_cast<int32_t>(blocks), codec};
    launch({"ops/cache_rows", "lkv_find_peaks"}, {blocks, kWaveThreads}, device, stream, arguments);
    launch({"ops/cache_rows", "lkv_peaks_to_scale"}, {1, kWaveThreads}, device, stream, arguments);
  });
}

void launch_dequantize(const DequantizeJob& job, const DeviceInfo& device, Stream stream) {
  launch_gather_rows(gpu::GatherCall(job), device, stream);
}

void launch_gather(const GatherJob& job, const DeviceInfo& device, Stream stream) {
  launch_gather_rows(gpu::GatherCall(job), device, stream);
}

void launch_merge(const MergeJob& job, const DeviceInfo& device, Stream stream) {
  gpu::MergeArguments arguments = gpu::describe_merge(job);
  const LaunchShape shape = row_shape(arguments.shape.rows, job.width, 0, device);
  if (job.parts.size() <= gpu::kListedParts) return launch(merge_kernel(job.type), shape, device, stream, arguments);
  with_own_workspace(job.parts.size() * sizeof(Partial), device, stream, [&](void* workspace) {
    auto* table = static_cast<Partial*>(workspace);
    for (size_t first = 0; first < job.parts.size(); first += gpu::kListedParts) {
      ListArguments piece{{}, table + first};
      const uint32_t count = piece.list.fill(job, first);
      launch({"ops/merge", "lkv_write_list"}, {1, count}, device, stream, piece);
    }
    arguments.table = table;
    launch(merge_kernel(job.type), shape, device, stream, arguments);
  });
}

}  // namespace lkv::hip
