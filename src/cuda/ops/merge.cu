// Merges partial results. A warp takes a row at a time, and reads each place before it writes it, so the result may be
// one of the parts.
#include <algorithm>

#include "core/softmax_state.hpp"
#include "cuda/ops/ops.hpp"
#include "cuda/ops/rows.cuh"
#include "cuda/ptx/control.cuh"
#include "cuda/workspace.hpp"

namespace lkv::cuda {
namespace {

constexpr int kWarps = 4;

// As many parts as travel in a kernel's parameters. More are listed in a workspace first, this many to a launch.
constexpr int kListedParts = 16;

struct PartList {
  Partial part[kListedParts];
};

struct MergeArguments {
  PartList list;
  const Partial* table;  // null where the list has them all
  int64_t count;
  Partial result;
  int64_t rows;
  int64_t tokens;
  int64_t heads;
  int32_t width;
  Scalar type;
};

struct RowIndex {
  int64_t request;
  int64_t token;
  int64_t head;

  [[nodiscard]] __device__ __forceinline__ uint8_t* in(const HeadRows& rows) const {
    return rows.row(request, token, head);
  }
  [[nodiscard]] __device__ __forceinline__ float& lse(const Partial& part) const {
    return *reinterpret_cast<float*>(in(part.lse));
  }
};

__device__ __forceinline__ void merge_row(const MergeArguments& job, const Partial* parts, RowIndex row) {
  SoftmaxState whole;
  for (int64_t p = 0; p < job.count; ++p) whole.merge(SoftmaxState::from_lse(row.lse(parts[p])));

  for (auto column = static_cast<int32_t>(threadIdx.x * kOctet); column < job.width; column += kWarpValues) {
    Octet sum{};
    for (int64_t p = 0; p < job.count; ++p) {
      const PlainOctet plain = PlainOctet::load(row.in(parts[p].out), column, job.type, job.width - column);
      const SoftmaxState part = SoftmaxState::from_lse(row.lse(parts[p]));
      if (part.empty()) continue;
      const Octet values = plain.decode(job.type);
      const float share = part.share_of(whole);
      sum = Octet::of([&](int i) { return fmaf(share, values.value[i], sum.value[i]); });
    }
    PlainOctet::encode(sum, job.type).store(row.in(job.result.out), column, job.type, job.width - column);
  }

  __syncwarp();
  if (threadIdx.x == 0 && job.result.lse.base != nullptr) row.lse(job.result) = whole.lse();
}

__global__ __launch_bounds__(32 * kWarps) void merge_rows(const __grid_constant__ MergeArguments job) {
  ptx::launch_dependents();
  ptx::wait_for_previous_kernel();
  const Partial* parts = job.table != nullptr ? job.table : job.list.part;
  for (int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.y; row < job.rows; row += int64_t{gridDim.x} * kWarps) {
    merge_row(job, parts, {row / job.heads / job.tokens, row / job.heads % job.tokens, row % job.heads});
  }
}

// Unlike a copy from the host, a kernel takes its parameters with it into a graph.
__global__ void write_list(const __grid_constant__ PartList list, Partial* table) {
  ptx::wait_for_previous_kernel();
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
  if (rows == 0) return;
  MergeArguments arguments{{},        nullptr, std::ssize(job.parts), job.result, rows, job.tokens, job.heads,
                           job.width, job.type};

  if (job.parts.size() <= kListedParts) {
    fill_list(arguments.list, job, 0);
  } else {
    void* own = own_workspace(kCounterBytes + job.parts.size() * sizeof(Partial), device, stream);
    auto* table = reinterpret_cast<Partial*>(static_cast<uint8_t*>(own) + kCounterBytes);
    for (size_t first = 0; first < job.parts.size(); first += kListedParts) {
      const uint32_t count = fill_list(arguments.list, job, first);
      launch<write_list>({dim3(1), dim3(count)}, device, stream, arguments.list, table + first);
    }
    arguments.table = table;
  }
  const int64_t blocks = smaller(ceil_div<int64_t>(rows, kWarps), int64_t{kBlocksPerSm} * device.sm_count);
  launch<merge_rows>({dim3(static_cast<uint32_t>(blocks)), dim3(32, kWarps)}, device, stream, arguments);
}

}  // namespace lkv::cuda
