// The kernels of `merge`.
#include "cuda/ops/ops.hpp"
#include "cuda/ops/row_launch.cuh"
#include "cuda/workspace/workspace.hpp"
#include "gpu/merge.cuh"

namespace lkv::cuda {
namespace {

using gpu::kListedParts;
using gpu::MergeArguments;
using gpu::PartList;

template <Scalar Type, int Batch>
__global__ __launch_bounds__(kMaxRowThreads) void merge_rows(const __grid_constant__ MergeArguments job) {
  ptx::pdl_launch_dependents();
  if (job.table != nullptr) ptx::pdl_wait();
  gpu::merge<Warp, Type, Batch>(job.shape, job.table != nullptr ? job.table : job.list.part, job.result);
}

// Two parts, the usual case, take half the registers.
template <Scalar Type>
void launch_rows(const MergeArguments& job, const DeviceInfo& device, cudaStream_t stream) {
  const LaunchShape shape = row_shape(job.shape.rows, job.shape.width, 0, device);
  if (job.shape.parts <= 2) {
    launch<merge_rows<Type, 2>>(shape, device, stream, job);
  } else {
    launch<merge_rows<Type, 8>>(shape, device, stream, job);
  }
}

__global__ void write_list(const __grid_constant__ PartList list, Partial* table) {
  ptx::pdl_wait();
  table[threadIdx.x] = list.part[threadIdx.x];
}

}  // namespace

void launch_merge(const MergeJob& job, const DeviceInfo& device, cudaStream_t stream) {
  MergeArguments arguments = gpu::describe_merge(job);
  const auto launch_typed = [&] {
    if (job.type == Scalar::kBf16) launch_rows<Scalar::kBf16>(arguments, device, stream);
    if (job.type == Scalar::kFp16) launch_rows<Scalar::kFp16>(arguments, device, stream);
    if (job.type == Scalar::kFp32) launch_rows<Scalar::kFp32>(arguments, device, stream);
  };
  if (job.parts.size() <= kListedParts) return launch_typed();
  with_own_workspace(kCounterBytes + job.parts.size() * sizeof(Partial), device, stream, [&](void* workspace) {
    auto* table = reinterpret_cast<Partial*>(static_cast<uint8_t*>(workspace) + kCounterBytes);
    for (size_t first = 0; first < job.parts.size(); first += kListedParts) {
      const uint32_t count = arguments.list.fill(job, first);
      launch<write_list>({dim3(1), dim3(count)}, device, stream, arguments.list, table + first);
    }
    arguments.table = table;
    launch_typed();
  });
}

}  // namespace lkv::cuda
