// The kernels of `merge`, and how its list of parts reaches them.
#include <algorithm>

#include "cuda/ops/ops.hpp"
#include "cuda/ops/row_launch.cuh"
#include "cuda/workspace/workspace.hpp"
#include "gpu/merge.cuh"

namespace lkv::cuda {
namespace {

// As many parts as travel in a kernel's parameters. More are listed in a workspace first, this many to a launch.
constexpr int kListedParts = 16;

struct PartList {
  Partial part[kListedParts];
};

struct MergeArguments {
  PartList list;
  const Partial* table;  // null where the list has them all
  Partial result;
  gpu::MergeShape shape;
};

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

// Unlike a copy from the host, a kernel takes its parameters with it into a graph.
__global__ void write_list(const __grid_constant__ PartList list, Partial* table) {
  ptx::pdl_wait();
  table[threadIdx.x] = list.part[threadIdx.x];
}

uint32_t fill_list(PartList& list, const MergeJob& job, size_t first) {
  const size_t count = std::min<size_t>(job.parts.size() - first, kListedParts);
  std::copy_n(job.parts.data() + first, count, list.part);
  return static_cast<uint32_t>(count);
}

}  // namespace

void launch_merge(const MergeJob& job, const DeviceInfo& device, cudaStream_t stream) {
  const int64_t rows = job.requests * job.tokens * job.heads;
  MergeArguments arguments{{}, nullptr, job.result, {std::ssize(job.parts), rows, job.tokens, job.heads, job.width}};

  const auto launch_typed = [&] {
    if (job.type == Scalar::kBf16) launch_rows<Scalar::kBf16>(arguments, device, stream);
    if (job.type == Scalar::kFp16) launch_rows<Scalar::kFp16>(arguments, device, stream);
    if (job.type == Scalar::kFp32) launch_rows<Scalar::kFp32>(arguments, device, stream);
  };
  if (job.parts.size() <= kListedParts) {
    fill_list(arguments.list, job, 0);
    return launch_typed();
  }
  with_own_workspace(kCounterBytes + job.parts.size() * sizeof(Partial), device, stream, [&](void* workspace) {
    auto* table = reinterpret_cast<Partial*>(static_cast<uint8_t*>(workspace) + kCounterBytes);
    for (size_t first = 0; first < job.parts.size(); first += kListedParts) {
      const uint32_t count = fill_list(arguments.list, job, first);
      launch<write_list>({dim3(1), dim3(count)}, device, stream, arguments.list, table + first);
    }
    arguments.table = table;
    launch_typed();
  });
}

}  // namespace lkv::cuda
