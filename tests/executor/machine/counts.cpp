#include "machine/counts.hpp"

#include <algorithm>
#include <map>

#include "machine/code_object.hpp"

namespace lkv::executor {
namespace {

// The LDS serves a wave in phases, each a set of lanes. In a cycle, each bank gives one dword to any number of them.
// Both halves of the wave have the same phases. Those of 16 bytes on 32 banks are AMD's, from its article on
// Composable Kernel, and gfx950's are from the HipKittens paper. The rest are assumed: lanes in order, 128 bytes at a
// time, and a transposing read as ds_read_b64.
struct BankRule {
  u32 banks;
  u32 phases[4];
};

BankRule rule_for(Target target, u32 bytes, bool is_write) {
  if (bytes <= 4) return {32, {0xffffffff}};
  if (target == Target::kGfx950 && !is_write && bytes == 8) return {64, {0xffffffff}};
  if (target == Target::kGfx950 && !is_write && bytes == 16) return {64, {0x0ff0f00f, 0xf00f0ff0}};
  if (bytes == 8) return {32, {0x0000ffff, 0xffff0000}};
  if (is_write) return {32, {0x000000ff, 0x0000ff00, 0x00ff0000, 0xff000000}};
  return {32, {0x00f0000f, 0x000f00f0, 0xf0000f00, 0x0f00f000}};
}

int cycles_of_phase(const LdsAccess& access, u64 lanes, u32 banks) {
  u32 dwords[kLanes];
  int count = 0;
  for_each_lane(lanes, [&](int lane) {
    for (u32 byte = 0; byte < access.bytes; byte += 4) dwords[count++] = (access.addresses[lane] + byte) / 4;
  });
  int load[kLanes] = {}, cycles = 0;
  for (int i = 0; i < count; ++i)
    if (std::find(dwords, dwords + i, dwords[i]) == dwords + i) cycles = std::max(cycles, ++load[dwords[i] % banks]);
  return cycles;
}

std::string json_object(const std::map<std::string, u64>& numbers) {
  std::string text;
  for (const auto& [key, number] : numbers)
    if (number != 0) text += format("%s\"%s\": %lu", text.empty() ? "" : ", ", key.c_str(), number);
  return "{" + text + "}";
}

}  // namespace

void Counts::add_lds_access(Target target, const Instruction& instruction, const LdsAccess& access, bool is_write) {
  const BankRule rule = rule_for(target, access.bytes, is_write);
  for (const int half : {0, 32}) {
    for (const u64 phase : rule.phases) {
      const int cycles = cycles_of_phase(access, phase << half & access.lanes, rule.banks);
      lds_cycles += cycles;
      instructions[&instruction - program].lds_conflict_cycles += std::max(cycles - 1, 0);
    }
  }
}

std::string Counts::json(const Kernel& kernel) const {
  std::map<std::string, u64> conflicts, by_mnemonic;
  u64 conflict_cycles = 0;
  for (size_t i = 0; i < instructions.size(); ++i) {
    by_mnemonic[std::string(program[i].mnemonic())] += instructions[i].executed;

    if (instructions[i].lds_conflict_cycles != 0) conflicts[program[i].text] += instructions[i].lds_conflict_cycles;
    conflict_cycles += instructions[i].lds_conflict_cycles;
  }
  std::string addresses;
  for (const u64 address : path) addresses += format("%s%lu", addresses.empty() ? "" : ", ", address);
  return format(R"({"kernel": "%s", "blocks": %lu, "threads": %lu, )", kernel.name.c_str(), blocks, threads) +
         format(R"("global_bytes_read": %lu, "global_bytes_written": %lu, )", global_bytes_read, global_bytes_written) +
         format(R"("peak_bytes_in_flight": %lu, )", peak_bytes_in_flight) +
         format(R"("die_bytes_read": %lu, )", die_lines.size() * kLineBytes) +
         format(R"("lds_cycles": %lu, "lds_conflict_cycles": %lu, )", lds_cycles, conflict_cycles) +
         R"("conflicts": )" + json_object(conflicts) + R"(, "instructions": )" + json_object(by_mnemonic) +
         R"(, "path": [)" + addresses + "]}";
}

}  // namespace lkv::executor
