// What one launch did, for those who reason about speed.
#pragma once

#include <vector>

#include "machine/lds.hpp"

namespace lkv::executor {

struct Kernel;

struct Counts {
  struct PerInstruction {
    u64 executed = 0, executed_by_first_wave = 0, lds_conflict_cycles = 0;
  };

  u64 blocks = 0, threads = 0;
  u64 global_bytes_read = 0, global_bytes_written = 0;  // by vector instructions' active lanes
  u64 peak_bytes_in_flight = 0;                         // of one wave's loads
  u64 lds_cycles = 0;                                   // of ds_read and ds_write, conflicts included
  const Instruction* program = nullptr;
  std::vector<PerInstruction> instructions;

  void add_execution(const Instruction& instruction, bool by_first_wave) {
    PerInstruction& counts = instructions[&instruction - program];
    ++counts.executed;
    counts.executed_by_first_wave += by_first_wave;
  }
  void add_lds_access(Target target, const Instruction& instruction, const LdsAccess& access, bool is_write);
  [[nodiscard]] std::string json(const Kernel& kernel) const;
};

}  // namespace lkv::executor
