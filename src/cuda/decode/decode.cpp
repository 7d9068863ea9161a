// The table of decode kernels, from which a call's shapes choose one.
#include "cuda/decode/decode.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>

#include "core/error.hpp"
#include "core/kernel_table.hpp"
#include "cuda/decode/hopper_narrow/narrow.hpp"
#include "cuda/decode/hopper_wide/wide.hpp"
#include "cuda/decode/portable/portable.hpp"
#include "cuda/dequant/dispatch.hpp"
#include "cuda/workspace/workspace.hpp"
#include "gpu/shapes.hpp"

namespace lkv::cuda {
namespace {

using gpu::query_rows;

void require_supported(const Problem& problem, const DeviceInfo& device) {
  refuse_fnuz(problem.cache);
  refuse_fnuz("q", static_cast<Codec>(problem.q_type));
  gpu::require_supported(problem, "CUDA");
  if (device.capability < portable::kLeastCapability) {
    fail(LKV_ERROR_UNSUPPORTED, device.name, " has compute capability ", device.capability / 10, '.',
         device.capability % 10, "; decoding needs 8.0 (Ampere) or later");
  }
}

struct Kernel {
  const char* name;
  std::string_view forced_by;  // this value of LATENTKV_CUDA_KERNEL
  bool needs_wgmma;
  const char* (*obstacle)(const Problem& problem);      // why it can't take the call, or null
  const char* (*disadvantage)(const Problem& problem);  // why a later kernel is faster, or null
  int32_t (*block_rows)(const Problem& problem);
  bool (*is_issue_bound)(const FormatRow& format);  // rather than by memory or power, so that every SM counts
  void (*launch)(const Call& call, const DeviceInfo& device, cudaStream_t stream);
};

const char* nothing(const Problem& /*problem*/) { return nullptr; }

// A 16-bit cache is bound by memory even with half a wide block empty, and the wide kernel has room for a third stage.
// Batch invariance would pay for the empty half with twice the workspace.
const char* too_few_rows(const Problem& problem) {
  const bool from_17_rows = !format_row(problem.cache.format).is_quantized() && !problem.batch_invariant;
  return query_rows(problem) > (from_17_rows ? 16 : 32) ? nullptr : "its blocks of 64 rows would be mostly empty";
}

int32_t narrow_block_rows(const Problem& problem) {
  const CacheView& cache = problem.cache;
  return query_rows(problem) > 16 && cache.latent_dim == 512 && narrow::takes_32_rows(format_row(cache.format)) ? 32
                                                                                                                : 16;
}

void launch_wide(const Call& call, const DeviceInfo& device, cudaStream_t stream) {
  with_format(call.problem.cache.format, [&](auto format) { wide::launch<format()>(call, device, stream); });
}

void launch_narrow(const Call& call, const DeviceInfo& device, cudaStream_t stream) {
  with_format(call.problem.cache.format, [&](auto format) { narrow::launch<format()>(call, device, stream); });
}

constexpr auto kKernels = std::to_array<Kernel>({
    {.name = "hopper_wide",
     .forced_by = "wide",
     .needs_wgmma = true,
     .obstacle = wide::obstacle,
     .disadvantage = too_few_rows,
     .block_rows = [](const Problem&) { return wide::kRows; },
     .is_issue_bound = [](const FormatRow&) { return false; },
     .launch = launch_wide},
    {.name = "hopper_narrow",
     .forced_by = {},
     .needs_wgmma = true,
     .obstacle = nothing,
     .disadvantage = nothing,
     .block_rows = narrow_block_rows,
     .is_issue_bound = [](const FormatRow& format) { return format.latent.codec == Codec::kE2m1; },
     .launch = launch_narrow},
    {.name = "portable",
     .forced_by = "portable",
     .needs_wgmma = false,
     .obstacle = nothing,
     .disadvantage = nothing,
     .block_rows = [](const Problem&) { return portable::kRows; },
     .is_issue_bound = [](const FormatRow&) { return true; },
     .launch = portable::launch},
});

// Read at every call, so that a process can compare kernels.
const Kernel* forced_kernel() {
  const char* value = std::getenv("LATENTKV_CUDA_KERNEL");
  if (value == nullptr || *value == '\0') return nullptr;
  const auto* found = std::ranges::find(kKernels, std::string_view(value), &Kernel::forced_by);
  if (found == kKernels.end()) {
    fail(LKV_ERROR_VALUE, "LATENTKV_CUDA_KERNEL is \"", value, "\"; it must be portable or wide, or unset");
  }
  return found;
}

// A forced kernel that can't take the call leaves it to those after it.
auto table_for(const Problem& problem, const DeviceInfo& device) {
  require_supported(problem, device);
  const auto obstacle = [&, forced = forced_kernel()](const Kernel& kernel) -> const char* {
    if (forced != nullptr && &kernel < forced) return "LATENTKV_CUDA_KERNEL forces another";
    if (kernel.needs_wgmma && device.capability != 90) return "the device lacks wgmma";
    const char* disadvantage = &kernel == forced ? nullptr : kernel.disadvantage(problem);
    return disadvantage != nullptr ? disadvantage : kernel.obstacle(problem);
  };
  return KernelTable(std::span<const Kernel>(kKernels), obstacle, [](const Kernel& kernel) { return kernel.name; });
}

Schedule schedule_of(const Problem& problem, const Kernel& kernel, const DeviceInfo& device) {
  constexpr int kMaxBlocks = kCounterBytes / (kCounterStride * sizeof(uint32_t));
  return {problem, kernel.block_rows(problem), min(device.sm_count, kMaxBlocks)};
}

// Counted in the smallest blocks, whose padding is the most, so that a size doesn't fall where blocks get larger.
int64_t slot_bytes(const Problem& problem, const Schedule& schedule) {
  const int32_t rows = problem.batch_invariant ? 16 : schedule.block_rows;
  return int64_t{schedule.block_rows / rows} * PartialLayout{rows, problem.cache.latent_dim / kPacketColumns}.bytes();
}

size_t workspace_bytes(const Problem& problem, const Schedule& schedule) {
  return min(kCounterBytes + partial_slots(problem, schedule) * slot_bytes(problem, schedule), kMaxWorkspaceBytes);
}

}  // namespace

KernelChoice explain_decode(const DecodeJob& job, const DeviceInfo& device) {
  const Problem& problem = job.problem;
  const auto table = table_for(problem, device);
  const Kernel& kernel = table.choose();
  const Schedule schedule = schedule_of(problem, kernel, device);
  return {kernel.name,
          text(&kernel == forced_kernel() ? "LATENTKV_CUDA_KERNEL forces it, and " : "", "on ", device.name,
               ", a request's ", query_rows(problem), " query rows or so go in blocks of ", schedule.block_rows,
               ", in ", schedule.cta_groups, " CTA groups of ", schedule.group_size, table.passed_over())};
}

size_t decode_workspace_size(const DecodeJob& job, const DeviceInfo& device) {
  const Problem& problem = job.problem;
  return workspace_bytes(problem, schedule_of(problem, table_for(problem, device).choose(), device));
}

void launch_decode(const DecodeJob& job, const DeviceInfo& device, void* workspace, cudaStream_t stream) {
  const Problem& problem = job.problem;
  const Kernel& kernel = table_for(problem, device).choose();
  const Schedule whole = schedule_of(problem, kernel, device);
  // A kernel that is bound by memory, or by the card's power, loses nothing when a few SMs idle.
  const int32_t spare_groups = kernel.is_issue_bound(format_row(problem.cache.format)) ? 0 : whole.cta_groups / 32;
  const auto launch_all = [&](void* memory) {
    const int64_t most_slots = int64_t{kMaxWorkspaceBytes - kCounterBytes} / slot_bytes(problem, whole);
    for_each_launch(problem, whole, most_slots, [&](const Schedule& schedule) {
      kernel.launch(gpu::describe_call(problem, schedule, spare_groups, memory), device, stream);
    });
  };
  if (workspace != nullptr) return launch_all(workspace);
  with_own_workspace(workspace_bytes(problem, whole), device, stream, std::ref(launch_all));
}

}  // namespace lkv::cuda
