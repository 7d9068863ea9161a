// Chooses a decode kernel from the call's shapes, and describes the call to it.
#include "cuda/decode/decode.hpp"

#include <cstdlib>
#include <string_view>

#include "core/codec.hpp"
#include "core/error.hpp"
#include "cuda/decode/hopper_narrow/narrow.hpp"
#include "cuda/decode/hopper_wide/wide.hpp"
#include "cuda/decode/portable/portable.hpp"
#include "cuda/formats/dispatch.hpp"
#include "cuda/workspace/workspace.hpp"

namespace lkv::cuda {
namespace {

enum class Kernel : uint8_t { kHopperNarrow, kHopperWide, kPortable };

struct Choice {
  Kernel kernel;
  int32_t block_rows;
};

void require_supported(const Problem& problem) {
  const CacheView& cache = problem.cache;
  if (cache.format == Format::kFp32 || problem.q_type == Scalar::kFp32) {
    fail(LKV_ERROR_UNSUPPORTED, "q or the cache is float32, which only the CPU takes; CUDA takes bfloat16 and float16");
  }
  const bool full = cache.latent_dim == 512 && (cache.rope_dim == 64 || cache.rope_dim == 0);
  const bool small = cache.latent_dim == 256 && (cache.rope_dim == 64 || cache.rope_dim == 32);
  if (!full && !(small && cache.format != Format::kFp8DsMla)) {
    fail(LKV_ERROR_UNSUPPORTED, "the cache's rows are ", cache.latent_dim, " + ", cache.rope_dim,
         "; CUDA takes 512 + 64, 512 + 0 and, except in fp8_ds_mla, 256 + 64 and 256 + 32");
  }
}

// The rows of one job. Under batch invariance a neighbour's query length must not matter.
int64_t query_rows(const Problem& problem) {
  const bool one_token = problem.sparse || problem.batch_invariant;
  return int64_t{problem.heads} * (one_token ? 1 : problem.q_len);
}

// Read at every call, so that a process can compare kernels.
std::string_view forced_kernel() {
  const char* value = std::getenv("LATENTKV_CUDA_KERNEL");
  const std::string_view name = value != nullptr ? value : "";
  if (!name.empty() && name != "portable" && name != "wide") {
    fail(LKV_ERROR_VALUE, "LATENTKV_CUDA_KERNEL is \"", name, "\"; it must be portable or wide, or unset");
  }
  return name;
}

// A 16-bit cache is bound by memory even with half a wide block empty, and the wide kernel has room for a third stage.
// Batch invariance would pay for the empty half with twice the workspace.
bool wants_wide(const Problem& problem, std::string_view forced) {
  const Format format = problem.cache.format;
  const bool from_17_rows = (format == Format::kBf16 || format == Format::kFp16) && !problem.batch_invariant;
  return query_rows(problem) > (from_17_rows ? 16 : 32) || forced == "wide";
}

Choice choose(const Problem& problem, const DeviceInfo& device) {
  require_supported(problem);
  if (device.capability < portable::kLeastCapability) {
    fail(LKV_ERROR_UNSUPPORTED, device.name, " has compute capability ", device.capability / 10, '.',
         device.capability % 10, "; decoding needs 8.0 (Ampere) or later");
  }
  const std::string_view forced = forced_kernel();
  if (forced == "portable" || device.capability != 90) return {Kernel::kPortable, portable::kRows};
  if (wants_wide(problem, forced) && wide::obstacle(problem) == nullptr) return {Kernel::kHopperWide, wide::kRows};
  return {Kernel::kHopperNarrow,
          query_rows(problem) > 16 && problem.cache.latent_dim == 512 && narrow::takes_32_rows(problem.cache.format)
              ? 32
              : 16};
}

Schedule schedule_of(const Problem& problem, const Choice& choice, const DeviceInfo& device) {
  constexpr int kMaxBlocks = kCounterBytes / (kCounterStride * sizeof(uint32_t));
  return {problem, choice.block_rows, smaller(device.sm_count, kMaxBlocks)};
}

// Counted in the smallest blocks, whose padding is the most, so that a size doesn't fall where blocks get larger.
int64_t slot_bytes(const Problem& problem, const Schedule& schedule) {
  const int32_t rows = problem.batch_invariant ? 16 : schedule.block_rows;
  return int64_t{schedule.block_rows / rows} * PartialLayout{rows, problem.cache.latent_dim / kPacketColumns}.bytes();
}

size_t workspace_bytes(const Problem& problem, const Schedule& schedule) {
  return smaller(kCounterBytes + partial_slots(problem, schedule) * slot_bytes(problem, schedule), kMaxWorkspaceBytes);
}

// A kernel that is bound by memory, or by the card's power, loses nothing when a few SMs idle.
int32_t spare_teams(const Problem& problem, const Choice& choice, const Schedule& schedule) {
  const Format format = problem.cache.format;
  const bool bound_by_decoding =
      format == Format::kMxfp4 || format == Format::kMxfp4Rope16 || choice.kernel == Kernel::kPortable;
  return bound_by_decoding && choice.kernel != Kernel::kHopperWide ? 0 : schedule.teams / 32;
}

const uint8_t* scales_end(const CacheView& cache) {
  if (cache.scales.base == nullptr || cache.pages == 0) return nullptr;
  const int scaled_columns = cache.latent_dim + (cache.format == Format::kMxfp4 ? cache.rope_dim : 0);
  return cache.scales.row(cache.pages - 1, cache.page_size - 1) + scaled_columns / kMxBlock;
}

void launch_kernel(const Problem& problem, const Choice& choice, const Schedule& schedule, void* workspace,
                   const DeviceInfo& device, cudaStream_t stream) {
  const int32_t entry_tokens = problem.sparse ? 1 : problem.cache.page_size;
  const PageMap& map = problem.map;
  const Call call{
      .row_lengths = map.indptr ? nullptr : static_cast<const int32_t*>(map.lengths.data),
      .row_tokens = static_cast<int32_t>(smaller(smaller(map.entries, kMaxLength) * entry_tokens, kMaxLength)),
      .plain = is_plain(problem, schedule),
      .schedule = schedule,
      .even = EvenDivision(problem, schedule, spare_teams(problem, choice, schedule)),
      .problem = problem,
      .by_heads = Divider(problem.heads),
      .by_page_size = Divider(problem.cache.page_size),
      .by_entry_tokens = Divider(entry_tokens),
      .entry_tokens = entry_tokens,
      .counters = static_cast<uint32_t*>(workspace),
      .partials = static_cast<uint8_t*>(workspace) + kCounterBytes,
      .scales_end = scales_end(problem.cache)};
  if (choice.kernel == Kernel::kPortable) {
    portable::launch(call, device, stream);
  } else {
    with_format(problem.cache.format, [&]<class F>(std::type_identity<F>) {
      (choice.kernel == Kernel::kHopperWide ? wide::launch<F> : narrow::launch<F>)(call, device, stream);
    });
  }
}

}  // namespace

KernelChoice explain_decode(const Problem& problem, const DeviceInfo& device) {
  const Choice choice = choose(problem, device);
  const Schedule schedule = schedule_of(problem, choice, device);
  const std::string_view forced = forced_kernel();
  const std::string blocks = text("a request has about ", query_rows(problem), " query rows: blocks of ",
                                  choice.block_rows, " rows, in ", schedule.teams, " teams of ", schedule.team_size);
  if (choice.kernel == Kernel::kPortable) {
    return {"portable", text(forced == "portable" ? "LATENTKV_CUDA_KERNEL forces it" : device.name + " lacks wgmma",
                             ", and ", blocks)};
  }
  const std::string reason = text(device.name, " has wgmma, and ", blocks);
  if (choice.kernel == Kernel::kHopperWide) {
    return {"hopper_wide", forced == "wide" ? "LATENTKV_CUDA_KERNEL forces it, and " + blocks : reason};
  }
  if (!wants_wide(problem, forced)) return {"hopper_narrow", reason};
  return {"hopper_narrow", text(reason, "; not hopper_wide, because ", wide::obstacle(problem))};
}

size_t decode_workspace_size(const Problem& problem, const DeviceInfo& device) {
  return workspace_bytes(problem, schedule_of(problem, choose(problem, device), device));
}

void launch_decode(const Problem& problem, const DeviceInfo& device, void* workspace, cudaStream_t stream) {
  const Choice choice = choose(problem, device);
  const Schedule whole = schedule_of(problem, choice, device);
  const auto launch_all = [&](void* memory) {
    const int64_t most_slots = int64_t{kMaxWorkspaceBytes - kCounterBytes} / slot_bytes(problem, whole);
    for_each_launch(problem, whole, most_slots, [&](const Schedule& schedule) {
      launch_kernel(problem, choice, schedule, memory, device, stream);
    });
  };
  if (workspace != nullptr) return launch_all(workspace);
  with_own_workspace(workspace_bytes(problem, whole), device, stream, std::ref(launch_all));
}

}  // namespace lkv::cuda
