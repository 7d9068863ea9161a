#include "cpu/dispatch.hpp"

#include <array>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "core/error.hpp"
#include "core/kernel_table.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace lkv::cpu {
namespace {

#ifdef __x86_64__
struct CpuidLeaf {
  explicit CpuidLeaf(unsigned leaf) { __get_cpuid_count(leaf, 0, &eax, &ebx, &ecx, &edx); }
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

// Linux lets a process use the tile registers only once it has asked.
bool amx_is_usable() {
  constexpr unsigned kBf16AndTiles = (1U << 22) | (1U << 24);
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return (CpuidLeaf(7).edx & kBf16AndTiles) == kBf16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  const bool avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (CpuidLeaf(1).ecx & bit_F16C) != 0;
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool bf16 = avx512 && __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512bf16");
  sets.push_back({"amx", bf16 && amx_is_usable(), &kAvx512Routines, &kAmxKernel, &kAmxIndexer});
  sets.push_back({"avx512_bf16", bf16, &kAvx512Routines, &kAvx512Bf16Kernel, &kAvx512Bf16Indexer});
  sets.push_back({"avx512", avx512, &kAvx512Routines, nullptr, &kAvx512Routines.index});
  // The bf16 dot product has twice the rate of the float32 multiply-add on AMD's cores, and half of it on Intel's.
  if (__builtin_cpu_is("intel")) std::swap(sets[1], sets[2]);
  sets.push_back({"avx2", avx2, &kAvx2Routines, nullptr, &kAvx2Routines.index});
#elif defined(__aarch64__)
  sets.push_back({"neon", true, &kNeonRoutines, nullptr, &kNeonRoutines.index});
#endif
  sets.push_back({"portable", true, &kPortableRoutines, nullptr, &kPortableRoutines.index});
  return sets;
}

std::string_view forced_name() {
  const char* name = std::getenv("LATENTKV_CPU_ISA");
  return name != nullptr ? name : "";
}

std::string present_names() {
  std::string names;
  for (const InstructionSet& set : instruction_sets()) {
    if (set.present) names += text(names.empty() ? "" : ", ", set.name);
  }
  return names;
}

// One of the kernels that an instruction set may have.
struct KernelEntry {
  const char* method;
  const DecodeKernel* (*of)(const InstructionSet& set);  // null where the set lacks it
  const char* (*obstacle)(const Problem& problem);
};

bool is_exact_in_bf16(Segment segment) {
  return segment.coding == Coding::kPlain ? segment.codec == Codec::kBf16 : segment.scale != ScaleKind::kFloatBlocks;
}

const char* bf16_obstacle(const Problem& problem) {
  if (problem.q_type == Scalar::kFp32) return "an fp32 query is not exact in bf16";
  if (problem.q_type == Scalar::kFp16) return "an fp16 query is not exact in bf16";
  const FormatRow& format = format_row(problem.cache.format);
  const bool exact = is_exact_in_bf16(format.latent) && is_exact_in_bf16(format.rope);
  return exact ? nullptr : "this format's values are not exact in bf16";
}

// Fastest first.
constexpr auto kKernels = std::to_array<KernelEntry>({
    {"bf16 products", [](const InstructionSet& set) { return set.bf16_kernel; }, bf16_obstacle},
    {"tiles widened to float32", [](const InstructionSet& set) { return &set.routines->floats; },
     [](const Problem& problem) {
       return problem.q_type == Scalar::kFp32 ? "an fp32 query needs more bits" : nullptr;
     }},
    {"scores summed in float64", [](const InstructionSet& set) { return &set.routines->exact; },
     [](const Problem& /*problem*/) -> const char* { return nullptr; }},
});

auto table_for(const InstructionSet& set, const Problem& problem) {
  const auto obstacle = [&](const KernelEntry& entry) {
    return entry.of(set) == nullptr ? "the instruction set has none" : entry.obstacle(problem);
  };
  return KernelTable(std::span<const KernelEntry>(kKernels), obstacle,
                     [](const KernelEntry& entry) { return entry.method; });
}

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

const InstructionSet& chosen_set() {
  const std::string_view name = forced_name();
  for (const InstructionSet& set : instruction_sets()) {
    if (name.empty() ? !set.present : name != set.name) continue;
    if (set.present) return set;
    fail(LKV_ERROR_UNSUPPORTED, "LATENTKV_CPU_ISA is '", name, "', which this machine lacks; it has ", present_names());
  }
  fail(LKV_ERROR_VALUE, "LATENTKV_CPU_ISA is '", name,
       "', which is no instruction set of this build; this machine has ", present_names());
}

const DecodeKernel& choose_kernel(const InstructionSet& set, const Problem& problem) {
  return *table_for(set, problem).choose().of(set);
}

KernelChoice explain_kernel(const InstructionSet& set, const Problem& problem) {
  const auto table = table_for(set, problem);
  const KernelEntry& entry = table.choose();
  const char* origin =
      forced_name().empty() ? " is this machine's best instruction set" : " is set by LATENTKV_CPU_ISA";
  return {entry.of(set)->name, text(set.name, origin, "; ", entry.method, table.passed_over())};
}

}  // namespace lkv::cpu
