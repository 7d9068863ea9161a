#include "cpu/dispatch.hpp"

#include <cstdlib>
#include <string_view>
#include <utility>

#include "core/error.hpp"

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
  sets.push_back({"amx", bf16 && amx_is_usable(), &kAvx512Routines, &kAmxKernel});
  sets.push_back({"avx512_bf16", bf16, &kAvx512Routines, &kAvx512Bf16Kernel});
  sets.push_back({"avx512", avx512, &kAvx512Routines, nullptr});
  // The bf16 dot product has twice the rate of the float32 multiply-add on AMD's cores, and half of it on Intel's.
  if (__builtin_cpu_is("intel")) std::swap(sets[1], sets[2]);
  sets.push_back({"avx2", avx2, &kAvx2Routines, nullptr});
#elif defined(__aarch64__)
  sets.push_back({"neon", true, &kNeonRoutines, nullptr});
#endif
  sets.push_back({"portable", true, &kPortableRoutines, nullptr});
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

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

bool set_is_forced() { return !forced_name().empty(); }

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

ChosenKernel choose_kernel(const InstructionSet& set, const Problem& problem) {
  if (problem.q_type == Scalar::kFp32) return {&set.routines->exact, "an fp32 query has its scores summed in float64"};
  if (set.bf16_kernel == nullptr) return {&set.routines->floats, "tiles are widened to float32"};
  const Format format = problem.cache.format;
  if (problem.q_type == Scalar::kFp16) return {&set.routines->floats, "an fp16 query is not exact in bf16"};
  if (format == Format::kBf16 || format == Format::kFp8 || format == Format::kMxfp4 || format == Format::kMxfp4Rope16) {
    return {set.bf16_kernel, "the query and the cache are exact in bf16"};
  }
  return {&set.routines->floats, "this format's values are not exact in bf16"};
}

}  // namespace lkv::cpu
