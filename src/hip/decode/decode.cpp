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

bool splits_query(const Problem& problem) {
  return problem.q_type == Scalar::kFp16 && format_row(problem.cache.format).is_quantized();
}

struct Kernel {
  const char* name;
  int32_t team_waves;
};

constexpr auto kKernels = std::to_array<Kernel>({{"mfma_narrow", 1}, {"mfma_paired", 2}, {"mfma_wide", kBlockWaves}});

auto table_for(const Problem& problem, const DeviceInfo& device) {
  gpu::require_supported(problem, "AMD");
  const RoundShape round = device.target == Target::kGfx950 ? kGfx950Round : kGfx942Round;
  const auto obstacle = [&problem, round](const Kernel& kernel) -> const char* {
    if (kernel.team_waves * round.wave_tokens < round.step_tokens) return "the LDS has no room for a step in each wave";
    const bool has_room = gpu::query_rows(problem) <= kernel.team_waves * rows_of_a_wave(splits_query(problem));
    return has_room || kernel.team_waves == kBlockWaves ? nullptr : "its blocks take too few query rows";
  };
  return KernelTable(std::span<const Kernel>(kKernels), obstacle, [](const Kernel& kernel) { return kernel.name; });
}

Schedule schedule_of(const Problem& problem, const Kernel& kernel, const DeviceInfo& device) {
  return {problem, kernel.team_waves * rows_of_a_wave(splits_query(problem)), min(device.cu_count, kMaxBlocks)};
}

// Counted in the smallest blocks, whose padding is the most, so that a size doesn't fall where blocks get larger.
int64_t slot_bytes(const Problem& problem, const Schedule& schedule) {
  const int32_t rows = rows_of_a_wave(splits_query(problem));
  const gpu::PartialLayout layout{rows, problem.cache.latent_dim / gpu::kPacketColumns};
  return int64_t{schedule.block_rows / rows} * layout.bytes();
}

size_t workspace_bytes(const Problem& problem, const Schedule& schedule) {
  return min(kCounterBytes + partial_slots(problem, schedule) * slot_bytes(problem, schedule), kMaxWorkspaceBytes);
}

}  // namespace

KernelChoice explain_decode(const Problem& problem, const DeviceInfo& device) {
  const auto table = table_for(problem, device);
  const Kernel& kernel = table.choose();
  const Schedule schedule = schedule_of(problem, kernel, device);
  return {kernel.name, text("on ", device.name, " (", target_name(device.target), "), a request's ",
                            gpu::query_rows(problem), " query rows or so go in blocks of ", schedule.block_rows,
                            splits_query(problem) ? ", half the usual since an fp16 query takes two bf16 terms" : "",
                            ", in ", schedule.cta_groups, " CTA groups of ", schedule.group_size, table.passed_over())};
}

size_t decode_workspace_size(const Problem& problem, const DeviceInfo& device) {
  return workspace_bytes(problem, schedule_of(problem, table_for(problem, device).choose(), device));
}

void launch_decode(const Problem& problem, const DeviceInfo& device, void* workspace, Stream stream) {
  const Kernel& kernel = table_for(problem, device).choose();
  const Schedule whole = schedule_of(problem, kernel, device);
  const std::string entry = std::string("lkv_decode_") + format_row(problem.cache.format).name;
  const LaunchShape shape{static_cast<uint32_t>(whole.blocks()), kBlockThreads};
  const auto launch_all = [&](void* memory) {
    const int64_t most_slots = int64_t{kMaxWorkspaceBytes - kCounterBytes} / slot_bytes(problem, whole);
    for_each_launch(problem, whole, most_slots, [&](const Schedule& schedule) {
      const DecodeArguments arguments{gpu::describe_call(problem, schedule, 0, memory), kernel.team_waves,
                                      splits_query(problem)};
      launch({"decode/decode", entry}, shape, device, stream, arguments);
      launch({"decode/combine", "lkv_combine"}, shape, device, stream, arguments);
    });
  };
  if (workspace != nullptr) return launch_all(workspace);
  with_own_workspace(workspace_bytes(problem, whole), device, stream, std::ref(launch_all));
}

}  // namespace lkv::hip
