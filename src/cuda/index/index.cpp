#include "cuda/index/index.hpp"

#include <cstdlib>
#include <string_view>

#include "cuda/index/kernels.hpp"
#include "cuda/workspace/workspace.hpp"

namespace lkv::cuda {
namespace {

// The variable is read at every call, so that a process can compare kernels.
bool takes_hopper_kernel(const DeviceInfo& device) {
  const char* forced = std::getenv("LATENTKV_CUDA_KERNEL");
  return device.capability == 90 && (forced == nullptr || std::string_view(forced) != "portable");
}

// A launch's query tokens, so that its schedule counts in 31 bits even if each has a pass of its own over a full table.
int32_t most_tokens(const Problem& problem) {
  constexpr int64_t kLeastStepKeys = 128;
  const int64_t keys = min(min(problem.map.entries, kMaxLength) * problem.cache.page_size, kMaxLength);
  return static_cast<int32_t>((int64_t{1} << 29) / (keys / kLeastStepKeys + 8));
}

}  // namespace

// The indexer has no counters, but leaves them as they are for the next decode.
size_t index_workspace_size(const IndexJob& job) { return gpu::index_workspace_size(job, kCounterBytes); }

void launch_index(const IndexJob& job, const DeviceInfo& device, void* workspace, cudaStream_t stream) {
  const auto launch_scores =
      takes_hopper_kernel(device) ? indexer::launch_hopper_scores : indexer::launch_portable_scores;
  const auto launch_chunk = [&](const gpu::IndexArguments& arguments) {
    launch_scores(arguments, device, stream);
    if (job.selects) indexer::launch_selection(arguments, device, stream);
  };
  if (!job.selects) return gpu::for_each_chunk(job, most_tokens(job.problem), nullptr, 0, launch_chunk);
  const size_t bytes = index_workspace_size(job);
  const auto launch_all = [&](void* memory) {
    gpu::for_each_chunk(job, most_tokens(job.problem), static_cast<uint8_t*>(memory) + kCounterBytes,
                        bytes - kCounterBytes, launch_chunk);
  };
  if (workspace != nullptr) return launch_all(workspace);
  with_own_workspace(bytes, device, stream, std::ref(launch_all));
}

}  // namespace lkv::cuda
