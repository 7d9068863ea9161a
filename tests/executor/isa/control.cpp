// Branches, barriers, waits, and the instructions that set the execution mask.
#include "isa/table.hpp"
#include "machine/wave.hpp"

namespace lkv::executor {
namespace {

template <class Condition>
void add_branch(Table& table, std::string_view name, Condition /*condition*/) {
  add(table, name, {[](Wave& wave, const Instruction& instruction) {
        if (Condition{}(wave))
          wave.jump = instruction.address + 4 + 4 * static_cast<i16>(instruction.operands[0].integer);
      }});
}

template <class Combine>
void add_save_exec(Table& table, std::string_view name, Combine /*combine*/) {
  add(table, name, {[](Wave& wave, const Instruction& instruction) {
        const u64 old = wave.exec(), mask = Combine{}(wave.uniform(instruction.operands[1], Type::kU64), old);
        wave.set_uniform(instruction.operands[0], old);
        wave.set_pair(kExec, mask);
        wave.scc = mask != 0;
      }});
}

// Scalar loads share lgkmcnt with the LDS but return in any order, so only a wait for none left covers them.
void wait(Wave& wave, const Instruction& instruction) {
  if (instruction.has(kVmcnt)) wave.queues[kVectorMemoryQueue].wait_until_left(instruction.get(kVmcnt));
  if (instruction.has(kLgkmcnt)) wave.queues[kLdsQueue].wait_until_left(instruction.get(kLgkmcnt));
  if (instruction.get(kLgkmcnt, 1) == 0) wave.loading_scalars.reset();
}

void end(Wave& wave, const Instruction& /*instruction*/) {
  for (Tickets& queue : wave.queues) queue.wait_until_left(0);
  wave.state = Wave::kEnded;
}

void get_pc(Wave& wave, const Instruction& instruction) {
  wave.set_uniform(instruction.operands[0], wave.image + instruction.address + 4);
}

void set_pc(Wave& wave, const Instruction& instruction) {
  wave.jump = wave.uniform(instruction.operands[0], Type::kU64) - wave.image;
}

}  // namespace

void add_control(Table& table) {
  add(table, "s_nop", {[](Wave&, const Instruction&) {}});
  add_alias(table, "s_setprio", "s_nop");
  add_alias(table, "v_nop", "s_nop");
  add(table, "s_waitcnt", {wait, modifier_range(kVmcnt, kExpcnt)});
  add(table, "s_barrier", {[](Wave& wave, const Instruction&) { wave.state = Wave::kAtBarrier; }});
  add(table, "s_endpgm", {end});
  add(table, "s_trap", {[](Wave&, const Instruction&) { fault("the kernel trapped"); }});
  add(table, "s_getpc_b64", {get_pc});
  add(table, "s_setpc_b64", {set_pc});

  add_branch(table, "s_branch", [](const Wave&) { return true; });
  add_branch(table, "s_cbranch_scc0", [](const Wave& wave) { return !wave.scc; });
  add_branch(table, "s_cbranch_scc1", [](const Wave& wave) { return wave.scc; });
  add_branch(table, "s_cbranch_vccz", [](const Wave& wave) { return wave.pair(kVcc) == 0; });
  add_branch(table, "s_cbranch_vccnz", [](const Wave& wave) { return wave.pair(kVcc) != 0; });
  add_branch(table, "s_cbranch_execz", [](const Wave& wave) { return wave.exec() == 0; });
  add_branch(table, "s_cbranch_execnz", [](const Wave& wave) { return wave.exec() != 0; });

  add_save_exec(table, "s_and_saveexec_b64", [](u64 a, u64 exec) { return a & exec; });
  add_save_exec(table, "s_or_saveexec_b64", [](u64 a, u64 exec) { return a | exec; });
  add_save_exec(table, "s_xor_saveexec_b64", [](u64 a, u64 exec) { return a ^ exec; });
  add_save_exec(table, "s_andn2_saveexec_b64", [](u64 a, u64 exec) { return a & ~exec; });
  add_save_exec(table, "s_orn2_saveexec_b64", [](u64 a, u64 exec) { return a | ~exec; });
}

}  // namespace lkv::executor
