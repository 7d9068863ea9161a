#include "hip/index/index.hpp"

#include <string>

#include "hip/index/arguments.hpp"
#include "hip/runtime/launch.hpp"
#include "hip/workspace/workspace.hpp"

namespace lkv::hip {
namespace {

// Four waves on each SIMD, which hide one another's loads.
constexpr int32_t kScoreBlocksPerCu = 4;

// `select` scores as many query tokens at a time as fit in this, and at least one.
constexpr int64_t kScratchBytes = int64_t{64} << 20;

int64_t row_bytes(const IndexJob& job) { return max(job.most_keys, 1) * int64_t{sizeof(float)}; }

void launch_tokens(const IndexJob& job, TokenRange tokens, const DeviceInfo& device, Stream stream) {
  IndexArguments arguments{job, {}, tokens};
  arguments.call.problem = job.problem;
  arguments.call.entry_tokens = job.problem.cache.page_size;
  arguments.call.by_entry_tokens = Divider(job.problem.cache.page_size);

  const std::string scoring = std::string("lkv_score_") + format_row(job.problem.cache.format).name;
  launch({"index/score", scoring}, {static_cast<uint32_t>(kScoreBlocksPerCu * device.cu_count), kScoreThreads}, device,
         stream, arguments);
  const auto blocks = static_cast<uint32_t>(min(tokens.end - tokens.begin, 2 * device.cu_count));
  launch({"index/lists", job.selects ? "lkv_select_keys" : "lkv_mark_bad_scores"}, {blocks, kListThreads}, device,
         stream, arguments);
}

}  // namespace

size_t index_workspace_size(const IndexJob& job) {
  return job.selects ? min(job.problem.q_tokens * row_bytes(job), max(kScratchBytes, row_bytes(job))) : 0;
}

void launch_index(const IndexJob& job, const DeviceInfo& device, void* workspace, Stream stream) {
  const int32_t tokens = job.problem.q_tokens;
  if (tokens == 0) return;
  if (!job.selects) return launch_tokens(job, {0, tokens}, device, stream);
  const size_t bytes = index_workspace_size(job);
  const auto launch_all = [&](void* memory) {
    IndexJob in_scratch = job;
    in_scratch.scores = {.base = static_cast<uint8_t*>(memory), .token_stride = row_bytes(job)};
    const auto step = static_cast<int32_t>(bytes / row_bytes(job));
    for (int32_t first = 0; first < tokens; first += step) {
      launch_tokens(in_scratch, {first, min(first + step, tokens)}, device, stream);
    }
  };
  if (workspace != nullptr) return launch_all(workspace);
  with_own_workspace(bytes, device, stream, std::ref(launch_all));
}

}  // namespace lkv::hip
