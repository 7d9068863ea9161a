#include "hip/index/index.hpp"

#include <string>

#include "hip/index/arguments.hpp"
#include "hip/runtime/launch.hpp"
#include "hip/workspace/workspace.hpp"

namespace lkv::hip {
namespace {

// Four waves on each SIMD, which hide one another's loads.
constexpr int32_t kScoreBlocksPerCu = 4;

void launch_chunk(const IndexArguments& arguments, const DeviceInfo& device, Stream stream) {
  const IndexJob& job = arguments.job;
  const std::string scoring = std::string("lkv_score_") + format_row(job.problem.cache.format).name;
  launch({"index/score", scoring}, {static_cast<uint32_t>(kScoreBlocksPerCu * device.cu_count), kScoreThreads}, device,
         stream, arguments);
  const auto blocks = static_cast<uint32_t>(min(arguments.tokens.end - arguments.tokens.begin, 2 * device.cu_count));
  launch({"index/lists", job.selects ? "lkv_select_keys" : "lkv_mark_bad_scores"}, {blocks, kListThreads}, device,
         stream, arguments);
}

}  // namespace

size_t index_workspace_size(const IndexJob& job) { return gpu::index_workspace_size(job, 0); }

void launch_index(const IndexJob& job, const DeviceInfo& device, void* workspace, Stream stream) {
  const size_t bytes = index_workspace_size(job);
  const auto launch_all = [&](void* memory) {
    gpu::for_each_chunk(job, job.problem.q_tokens, memory, bytes,
                        [&](const IndexArguments& arguments) { launch_chunk(arguments, device, stream); });
  };
  if (workspace != nullptr || !job.selects) return launch_all(workspace);
  with_own_workspace(bytes, device, stream, std::ref(launch_all));
}

}  // namespace lkv::hip
