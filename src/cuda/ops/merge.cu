// Merges partial results. A block takes a row at a time, and reads each place before it writes it, so the result may be
// one of the parts.
#include <algorithm>

#include "core/softmax_state.hpp"
#include "cuda/decode/lanes.cuh"
#include "cuda/ops/ops.hpp"
#include "cuda/ops/rows.cuh"
#include "cuda/ptx/control.cuh"
#include "cuda/workspace/workspace.hpp"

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
  int64_t count;
  Partial result;
  int64_t rows;
  int64_t tokens;
  int64_t heads;
  int32_t width;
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

// One octet's sum over the parts so far.
struct MergedOctet {
  SoftmaxState state;
  Octet sum{};

  // Adds `count` parts, up to a Batch, whose loads are in flight together. Lane i has the addresses of part i % Batch.
  template <Scalar Type, int Batch>
  __device__ __forceinline__ void add(const uint8_t* lanes_row, const float* lanes_lse, int count, int32_t column,
                                      int32_t width) {
    const float lse = lane_index() % Batch < count ? *lanes_lse : -INFINITY;
    PlainOctet stored[Batch];
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      const auto row = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(lanes_row), i);
      if (i < count) stored[i] = PlainOctet::load(bits_as<const uint8_t*>(row), column, Type, width - column);
    }

    const SoftmaxState part = SoftmaxState::of_part(lse);
    const float reference = fmaxf(state.reference, max_over_lanes(part.reference, 1, Batch));
    const float weight = part.sum * part.weight_at(reference);
    const float shrink = state.weight_at(reference);
    state = {reference, state.sum * shrink + sum_over_lanes(weight, 1, Batch)};
    sum = Octet::of([&](int k) { return sum.value[k] * shrink; });

    const uint32_t filled = __ballot_sync(kAllLanes, !part.empty());
#pragma unroll
    for (int i = 0; i < Batch; ++i) {
      const float share = __shfl_sync(kAllLanes, weight, i);
      if ((filled >> i & 1) == 0) continue;
      const Octet values = stored[i].decode(Type);
      sum = Octet::of([&](int k) { return fmaf(share, values.value[k], sum.value[k]); });
    }
  }
};

template <Scalar Type, int Batch>
__device__ __forceinline__ void merge_row(const MergeArguments& job, const Partial* parts, RowIndex row) {
  uint8_t* out = row.in(job.result.out);
  MergedOctet merged;
  int32_t first_column = static_cast<int32_t>(threadIdx.y) * kWarpValues;
  do {
    const int32_t column = first_column + lane_index() * kOctet;
    merged = {};
    LKV_KEEP_ROLLED
    for (int64_t first = 0; first < job.count; first += Batch) {
      const auto count = static_cast<int>(smaller<int64_t>(job.count - first, Batch));
      const Partial& part = parts[first + smaller(lane_index() % Batch, count - 1)];
      const uint8_t* from = row.in(part.out);
      const float* lse = &row.lse(part);
      ptx::wait_for_previous_kernel();
      merged.add<Type, Batch>(from, lse, count, column, job.width);
    }
    const float normalizer = merged.state.normalizer();
    const Octet result = Octet::of([&](int k) { return merged.sum.value[k] * normalizer; });
    PlainOctet::encode(result, Type).store(out, column, Type, job.width - column);
    first_column += static_cast<int32_t>(blockDim.y) * kWarpValues;
  } while (first_column < job.width);

  __syncthreads();
  if (threadIdx.x == 0 && threadIdx.y == 0 && job.result.lse.base != nullptr) row.lse(job.result) = merged.state.lse();
}

template <Scalar Type, int Batch>
__global__ __launch_bounds__(32 * kMaxRowWarps) void merge_rows(const __grid_constant__ MergeArguments job) {
  ptx::launch_dependents();
  if (job.table != nullptr) ptx::wait_for_previous_kernel();
  const Partial* parts = job.table != nullptr ? job.table : job.list.part;
  for (int64_t row = blockIdx.x; row < job.rows; row += gridDim.x) {
    merge_row<Type, Batch>(job, parts, {row / job.heads / job.tokens, row / job.heads % job.tokens, row % job.heads});
  }
}

// Two parts, the usual case, take half the registers.
template <Scalar Type>
void launch_rows(const MergeArguments& job, const DeviceInfo& device, cudaStream_t stream) {
  const LaunchShape shape = row_shape(job.rows, larger(job.width, 1), 0, device);
  if (job.count <= 2) {
    launch<merge_rows<Type, 2>>(shape, device, stream, job);
  } else {
    launch<merge_rows<Type, 8>>(shape, device, stream, job);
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
  MergeArguments arguments{{}, nullptr, std::ssize(job.parts), job.result, rows, job.tokens, job.heads, job.width};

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
