// The table of decode kernels, from which a call's shapes choose one.
#include "cuda/decode/decode.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <optional>
#include <string_view>

#include "core/error.hpp"
#include "core/kernel_table.hpp"
#include "cuda/decode/general/general.hpp"
#include "cuda/decode/hopper_cluster/cluster.hpp"
#include "cuda/decode/hopper_narrow/narrow.hpp"
#include "cuda/decode/hopper_wide/wide.hpp"
#include "cuda/decode/hopper_wide_general/wide_general.hpp"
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

std::string describe_cta_groups(const Problem& /*problem*/, const Schedule& schedule, const DeviceInfo& /*device*/) {
  return text("blocks of ", schedule.block_rows, ", in ", schedule.cta_groups, " CTA groups of ", schedule.group_size);
}

struct Kernel {
  const char* name;
  std::string_view forced_by;  // this value of LATENTKV_CUDA_KERNEL
  bool needs_wgmma;
  const char* (*obstacle)(const DecodeJob& job);                                  // why it can't take the call, or null
  const char* (*disadvantage)(const Problem& problem, const DeviceInfo& device);  // why a later one is faster, or null
  int32_t (*block_rows)(const DecodeJob& job, const DeviceInfo& device);
  bool (*is_issue_bound)(const FormatRow& format);  // rather than by memory or power, so that every SM counts
  bool can_rehearse = false;
  bool needs_workspace = true;
  void (*launch)(const DecodeJob& job, const Call& call, const DeviceInfo& device, cudaStream_t stream);
  decltype(&describe_cta_groups) describe = describe_cta_groups;
};

constexpr auto kNothing = [](const auto&... /*call*/) -> const char* { return nullptr; };

// Read at every call, so that a process can compare kernels.
std::string_view forced_name() {
  const char* value = std::getenv("LATENTKV_CUDA_KERNEL");
  return value == nullptr ? "" : value;
}

// Whether blocks of so many rows would have only a few tiles each, even at the longest lengths that the table allows.
// Their time then goes to loading the query and merging partial results, so smaller blocks are faster, although more of
// them read each tile. A forced kernel keeps its large blocks, so that tests reach them.
bool is_short(const Problem& problem, int32_t block_rows, int32_t tiles_a_block, const DeviceInfo& device) {
  const int64_t row_blocks = problem.jobs() * ceil_div<int64_t>(query_rows(problem), block_rows);
  return !problem.batch_invariant && forced_name().empty() && 2 * row_blocks <= device.sm_count &&
         row_blocks * most_tiles(problem) <= int64_t{tiles_a_block} * device.sm_count;
}

// A 16-bit cache is bound by memory even with half a wide block empty, and the wide kernel has room for a third stage.
// The general kernel, which has no blocks of 32, would take as long for two of 16.
// Batch invariance would pay for the empty half with twice the workspace.
const char* too_little_for_wide_blocks(const Problem& problem, const DeviceInfo& device) {
  const FormatRow& format = format_row(problem.cache.format);
  const bool from_17_rows = (!format.is_quantized() || !has_own_kernels(format)) && !problem.batch_invariant;
  if (query_rows(problem) <= (from_17_rows ? 16 : 32)) return "its blocks of 64 rows would be mostly empty";
  return is_short(problem, wide::kRows, 2, device) ? "its blocks would have too few tiles each" : nullptr;
}

bool gains_by_32_rows(const Problem& problem, const DeviceInfo& device) {
  return query_rows(problem) > 16 && !is_short(problem, 32, 4, device);
}

int32_t narrow_block_rows(const DecodeJob& job, const DeviceInfo& device) {
  const CacheView& cache = job.problem.cache;
  const bool may_take_32 = cache.latent_dim == 512 && narrow::takes_32_rows(format_row(cache.format));
  return may_take_32 && gains_by_32_rows(job.problem, device) ? 32 : 16;
}

void launch_narrow(const DecodeJob& /*job*/, const Call& call, const DeviceInfo& device, cudaStream_t stream) {
  with_format(call.problem.cache.format, [&](auto format) { narrow::launch<format()>(call, device, stream); });
}

// For the jobs with so many query rows. Where those are the long ones, the CTA groups are sized for the longest query,
// and not for the mean.
Schedule schedule_of_some(const Problem& problem, int32_t block_rows, int32_t resident, int32_t least_rows,
                          int32_t most_rows) {
  const Schedule all(problem, block_rows, resident);
  Problem sized = problem;
  if (least_rows > 0) sized.batch = 1;
  Schedule some(sized, block_rows, resident);
  some.jobs = all.jobs;
  some.gap = all.gap;
  some.least_rows = least_rows;
  some.most_rows = most_rows;
  return some;
}

void launch_wide(const DecodeJob& job, const Call& call, const DeviceInfo& device, cudaStream_t stream) {
  with_format(call.problem.cache.format, [&](auto format) { wide::launch<format()>(call, device, stream); });
  if (!wide::may_need_redo(call.problem)) return;
  const Schedule& first = call.schedule;
  const Schedule schedule =
      schedule_of_some(call.problem, narrow_block_rows(job, device), first.resident, first.least_rows, first.most_rows);
  Call redo = gpu::describe_call(call.problem, schedule, 0, call.counters);
  redo.is_redo = true;
  launch_narrow(job, redo, device, stream);
}

void launch_portable(const DecodeJob& /*job*/, const Call& call, const DeviceInfo& device, cudaStream_t stream) {
  portable::launch(call, device, stream);
}

const char* needs_a_general_kernel(const DecodeJob& job) {
  if (job.extra) return "it reads only one cache";
  if (job.problem.window != 0) return "it takes no window";
  return has_own_kernels(format_row(job.problem.cache.format)) ? nullptr : "it doesn't read this format";
}

const char* wide_obstacle(const DecodeJob& job) {
  const char* reason = needs_a_general_kernel(job);
  return reason != nullptr ? reason : wide::obstacle(job.problem);
}

std::string describe_wide(const Problem& problem, const Schedule& schedule, const DeviceInfo& device) {
  return describe_cta_groups(problem, schedule, device) +
         (wide::may_need_redo(problem) ? ", which hopper_narrow attends again if their values don't fit fp16" : "");
}

constexpr auto kKernels = std::to_array<Kernel>({
    {.name = "hopper_cluster",
     .forced_by = "cluster",
     .needs_wgmma = true,
     .obstacle = cluster::obstacle,
     .disadvantage = cluster::disadvantage,
     // A workspace's size must not fall as a shape grows into this kernel's range, so it asks for the least.
     .block_rows = [](const DecodeJob&, const DeviceInfo&) { return 16; },
     .is_issue_bound = [](const FormatRow&) { return true; },
     .needs_workspace = false,
     .launch = cluster::launch,
     .describe = [](const Problem& problem, const Schedule&,
                    const DeviceInfo& device) { return cluster::describe(problem, device); }},
    {.name = "hopper_wide",
     .forced_by = "wide",
     .needs_wgmma = true,
     .obstacle = wide_obstacle,
     .disadvantage = too_little_for_wide_blocks,
     .block_rows = [](const DecodeJob&, const DeviceInfo&) { return wide::kRows; },
     .is_issue_bound = [](const FormatRow&) { return false; },
     .launch = launch_wide,
     .describe = describe_wide},
    {.name = "hopper_wide_general",
     .forced_by = {},
     .needs_wgmma = true,
     .obstacle = wide::general_obstacle,
     .disadvantage = too_little_for_wide_blocks,
     .block_rows = [](const DecodeJob&, const DeviceInfo&) { return wide::kRows; },
     .is_issue_bound = [](const FormatRow&) { return false; },
     .launch = wide::launch_general},
    {.name = "hopper_narrow",
     .forced_by = "narrow",
     .needs_wgmma = true,
     .obstacle = needs_a_general_kernel,
     .disadvantage = kNothing,
     .block_rows = narrow_block_rows,
     .is_issue_bound = [](const FormatRow& format) { return format.latent.codec == Codec::kE2m1; },
     .launch = launch_narrow},
    {.name = "hopper_general",
     .forced_by = {},
     .needs_wgmma = true,
     .obstacle = general::hopper_obstacle,
     .disadvantage = kNothing,
     .block_rows = [](const DecodeJob& job, const DeviceInfo&) { return general::block_rows(job); },
     .is_issue_bound = [](const FormatRow&) { return true; },
     .can_rehearse = true,
     .launch = general::launch_on_hopper},
    {.name = "portable",
     .forced_by = "portable",
     .needs_wgmma = false,
     .obstacle = needs_a_general_kernel,
     .disadvantage = kNothing,
     .block_rows = [](const DecodeJob&, const DeviceInfo&) { return portable::kRows; },
     .is_issue_bound = [](const FormatRow&) { return true; },
     .launch = launch_portable},
    {.name = "portable_general",
     .forced_by = "general",
     .needs_wgmma = false,
     .obstacle = kNothing,
     .disadvantage = kNothing,
     .block_rows = [](const DecodeJob& job, const DeviceInfo&) { return general::block_rows(job); },
     .is_issue_bound = [](const FormatRow&) { return true; },
     .launch = general::launch_portable},
});

const Kernel* forced_kernel() {
  const std::string_view value = forced_name();
  if (value.empty()) return nullptr;
  const auto* found = std::ranges::find(kKernels, value, &Kernel::forced_by);
  if (found == kKernels.end()) {
    fail(LKV_ERROR_VALUE, "LATENTKV_CUDA_KERNEL is \"", value,
         "\"; it must be cluster, wide, narrow, portable or general, or unset");
  }
  return found;
}

// A forced kernel that can't take the call leaves it to those after it.
auto table_for(const DecodeJob& job, const DeviceInfo& device) {
  require_supported(job.problem, device);
  if (job.extra) require_supported(*job.extra, device);
  const auto obstacle = [&, forced = forced_kernel()](const Kernel& kernel) -> const char* {
    if (forced != nullptr && &kernel < forced) return "LATENTKV_CUDA_KERNEL forces another";
    if (kernel.needs_wgmma && device.capability != 90) return "the device lacks wgmma";
    const char* reason = kernel.obstacle(job);
    return reason != nullptr || &kernel == forced ? reason
                                                  : kernel.disadvantage(with_joined_lists(job.problem, job), device);
  };
  return KernelTable(std::span<const Kernel>(kKernels), obstacle, [](const Kernel& kernel) { return kernel.name; });
}

// A kernel and its schedule, for all of a call's jobs or for some.
struct Part {
  DecodeJob job;
  const Kernel& kernel;
  Problem problem;  // with the lists of both caches
  Schedule schedule;

  Part(const DecodeJob& whole, const DeviceInfo& device)
      : job(whole),
        kernel(table_for(job, device).choose()),
        problem(with_joined_lists(job.problem, job)),
        schedule(problem, kernel.block_rows(job, device), min(device.sm_count, kMaxBlocks)) {}

  // Counted in the smallest blocks, whose padding is the most, so that a size doesn't fall where blocks get larger.
  [[nodiscard]] int64_t slot_bytes() const {
    const int32_t rows = problem.batch_invariant ? 16 : max(schedule.block_rows, 16);
    return int64_t{ceil_div(schedule.block_rows, rows)} *
           PartialLayout{rows, problem.cache.latent_dim / kPacketColumns}.bytes();
  }

  [[nodiscard]] size_t workspace_bytes() const {
    return min(kCounterBytes + partial_slots(problem, schedule) * slot_bytes(), kMaxWorkspaceBytes);
  }

  void launch(const DeviceInfo& device, void* workspace, cudaStream_t stream) const {
    // A kernel that is bound by memory, or by the card's power, loses nothing when a few SMs idle.
    const int32_t spare_groups = kernel.is_issue_bound(format_row(problem.cache.format)) ? 0 : schedule.cta_groups / 32;
    const int64_t most_slots = int64_t{kMaxWorkspaceBytes - kCounterBytes} / slot_bytes();
    for_each_launch(problem, schedule, most_slots, [&](const Schedule& some) {
      Call call = gpu::describe_call(problem, some, spare_groups, workspace);
      // That takes a query row, an entry of the table, and a slot of the block's own.
      call.rehearses = kernel.can_rehearse && problem.q_tokens > 0 && call.row_tokens > 0 && !problem.batch_invariant;
      kernel.launch(job, call, device, stream);
    });
  }

 private:
  static constexpr int kMaxBlocks = kCounterBytes / (kCounterStride * sizeof(uint32_t));
};

// Only the device knows how a ragged call's query tokens are shared out. Where some requests may be long and others
// have one token, no CTA group suits both, so the short ones get a launch of their own.
struct Plan {
  Part main;
  std::optional<Part> short_queries;

  Plan(const DecodeJob& job, const DeviceInfo& device) : main(job, device) {
    const Problem& problem = job.problem;
    if (!problem.may_be_ragged || problem.batch_invariant || problem.q_len <= kLongestDraft) return;
    DecodeJob decodes = job;
    decodes.problem.q_len = 1;
    const int32_t rows = short_queries.emplace(decodes, device).schedule.pass_rows();
    short_queries->schedule.most_rows = rows;
    main.schedule = schedule_of_some(problem, main.schedule.block_rows, main.schedule.resident, rows + 1, INT32_MAX);
  }

  [[nodiscard]] size_t workspace_bytes() const {
    return max(main.workspace_bytes(), short_queries ? short_queries->workspace_bytes() : 0);
  }

 private:
  static constexpr int kLongestDraft = 8;
};

}  // namespace

KernelChoice explain_decode(const DecodeJob& job, const DeviceInfo& device) {
  const Plan plan(job, device);
  const Schedule& schedule = plan.main.schedule;
  const auto table = table_for(job, device);
  const Kernel& kernel = table.choose();
  const std::string first = plan.short_queries ? text(", after a launch of ", plan.short_queries->kernel.name,
                                                      " for the requests with up to ", schedule.least_rows - 1)
                                               : "";
  return {kernel.name, text(&kernel == forced_kernel() ? "LATENTKV_CUDA_KERNEL forces it, and " : "", "on ",
                            device.name, ", a request's ", query_rows(job.problem), " query rows or so go in ",
                            kernel.describe(plan.main.problem, schedule, device), first, table.passed_over())};
}

size_t decode_workspace_size(const DecodeJob& job, const DeviceInfo& device) {
  return Plan(job, device).workspace_bytes();
}

void launch_decode(const DecodeJob& job, const DeviceInfo& device, void* workspace, cudaStream_t stream) {
  const Plan plan(job, device);
  const auto launch_all = [&](void* memory) {
    if (plan.short_queries) plan.short_queries->launch(device, memory, stream);
    plan.main.launch(device, memory, stream);
  };
  if (workspace != nullptr || !plan.main.kernel.needs_workspace) return launch_all(workspace);
  with_own_workspace(plan.workspace_bytes(), device, stream, std::ref(launch_all));
}

}  // namespace lkv::cuda
