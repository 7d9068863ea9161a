// The table of decode kernels, from which a call's shapes choose one. Its rows differ in how a block's waves divide the
// work, and run the same machine code.
#include "hip/decode/decode.hpp"

#include <array>
#include <string>

#include "core/error.hpp"
#include "core/kernel_table.hpp"
#include "gpu/shapes.hpp"
#include "hip/decode/arguments.hpp"
#include "hip/runtime/launch.hpp"
#include "hip/workspace/workspace.hpp"

namespace lkv::hip {
namespace {

using gpu::splits_query;

struct Kernel {
  const char* name;
  int32_t team_waves;
};

constexpr auto kKernels = std::to_array<Kernel>({{"mfma_narrow", 1}, {"mfma_paired", 2}, {"mfma_wide", kBlockWaves}});

auto table_for(const DecodeJob& job, const DeviceInfo& device) {
  gpu::require_supported(job.problem, "AMD");
  if (job.extra) gpu::require_supported(*job.extra, "AMD");
  const RoundShape round = device.target == Target::kGfx950 ? kGfx950Round : kGfx942Round;
  const auto obstacle = [&job, round](const Kernel& kernel) -> const char* {
    if (kernel.team_waves * round.wave_tokens < round.step_tokens) return "the LDS has no room for a step in each wave";
    const bool has_room = gpu::query_rows(job.problem) <= kernel.team_waves * rows_of_a_wave(splits_query(job));
    return has_room || kernel.team_waves == kBlockWaves ? nullptr : "its blocks take too few query rows";
  };
  return KernelTable(std::span<const Kernel>(kKernels), obstacle, [](const Kernel& kernel) { return kernel.name; });
}

// A workspace holds the combine tasks, the blocks' carries if there are two caches, and the partial results.
struct Plan {
  Problem problem;
  int32_t team_waves;
  int32_t wave_rows;
  Schedule schedule;
  int64_t slot_bytes;
  int64_t carry_bytes;

  Plan(const DecodeJob& job, const DeviceInfo& device)
      : problem(with_joined_lists(job.problem, job)),
        team_waves(table_for(job, device).choose().team_waves),
        wave_rows(rows_of_a_wave(splits_query(job))),
        schedule(problem, team_waves * wave_rows, min(device.cu_count, kMaxBlocks)),
        // Counted in the smallest blocks, whose padding is the most, so that a size doesn't fall where blocks get
        // larger.
        slot_bytes(int64_t{team_waves} *
                   gpu::PartialLayout{wave_rows, problem.cache.latent_dim / gpu::kPacketColumns}.bytes()),
        carry_bytes(job.extra ? schedule.resident * slot_bytes : 0) {}

  [[nodiscard]] size_t workspace_bytes() const {
    return min(kCounterBytes + carry_bytes + partial_slots(problem, schedule) * slot_bytes, kMaxWorkspaceBytes);
  }
  [[nodiscard]] int64_t most_slots() const {
    return (int64_t{kMaxWorkspaceBytes - kCounterBytes} - carry_bytes) / slot_bytes;
  }
};

DecodeLaunch describe_launch(const DecodeJob& job, const Plan& plan, const Schedule& schedule, void* workspace) {
  const auto arguments_for = [&](const Problem& problem) {
    gpu::Call call = gpu::describe_call(with_joined_lists(problem, job), schedule, 0, workspace);
    uint8_t* carries = call.partials;
    call.partials += plan.carry_bytes;
    return DecodeArguments{call, carries, plan.team_waves, splits_query(job)};
  };
  const DecodeArguments first = arguments_for(job.problem);
  return {{first, job.extra ? arguments_for(*job.extra) : first}, {schedule, job}};
}

}  // namespace

KernelChoice explain_decode(const DecodeJob& job, const DeviceInfo& device) {
  const auto table = table_for(job, device);
  const Schedule schedule = Plan(job, device).schedule;
  return {table.choose().name,
          text("on ", device.name, " (", target_name(device.target), "), a request's ", gpu::query_rows(job.problem),
               " query rows or so go in blocks of ", schedule.block_rows,
               splits_query(job) ? ", half the usual since an fp16 query takes two bf16 terms" : "", ", in ",
               schedule.cta_groups, " CTA groups of ", schedule.group_size, table.passed_over())};
}

size_t decode_workspace_size(const DecodeJob& job, const DeviceInfo& device) {
  return Plan(job, device).workspace_bytes();
}

void launch_decode(const DecodeJob& job, const DeviceInfo& device, void* workspace, Stream stream) {
  const Plan plan(job, device);
  const Format format = job.problem.cache.format;
  const std::string own_entry = std::string("lkv_decode_") + format_row(format).name;
  const KernelName attention = job.extra && job.extra->cache.format != format
                                   ? KernelName{"decode/two_formats", "lkv_two_formats"}
                                   : KernelName{"decode/decode", own_entry};
  const LaunchShape shape{static_cast<uint32_t>(plan.schedule.blocks()), kBlockThreads};
  const auto launch_all = [&](void* memory) {
    for_each_launch(plan.problem, plan.schedule, plan.most_slots(), [&](const Schedule& schedule) {
      const DecodeLaunch arguments = describe_launch(job, plan, schedule, memory);
      launch(attention, shape, device, stream, arguments);
      launch({"decode/combine", "lkv_combine"}, shape, device, stream, arguments);
    });
  };
  if (workspace != nullptr) return launch_all(workspace);
  with_own_workspace(plan.workspace_bytes(), device, stream, std::ref(launch_all));
}

}  // namespace lkv::hip
