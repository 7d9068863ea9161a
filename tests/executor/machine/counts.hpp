// What one launch did, for those who reason about speed.
#pragma once

#include <unordered_set>
#include <vector>

#include "machine/lds.hpp"

namespace lkv::executor {

struct Kernel;

struct Counts {
  static constexpr u64 kDies = 8, kLineBytes = 128;

  struct PerInstruction {
    u64 executed = 0, lds_conflict_cycles = 0;
  };

  u64 blocks = 0, threads = 0;
  u64 global_bytes_read = 0, global_bytes_written = 0;  // by vector instructions' active lanes
  u64 peak_bytes_in_flight = 0;                         // of one wave's loads
  u64 lds_cycles = 0;                                   // of ds_read and ds_write, conflicts included
  const Instruction* program = nullptr;
  std::vector<PerInstruction> instructions;
  std::vector<u64> path;  // the addresses that block 0's wave 0 ran, in order
  std::unordered_set<u64> die_lines;
  u64 block = 0;  // the one that is running

  void add_execution(const Instruction& instruction, int wave) {
    ++instructions[&instruction - program].executed;
    if (block == 0 && wave == 0) path.push_back(instruction.address);
  }
  // Blocks go to the dies in turn, and each die has an L2 of its own.
  void add_line_read(const void* place) {
    die_lines.insert(reinterpret_cast<u64>(place) / kLineBytes * kDies + block % kDies);
  }
  void add_lds_access(Target target, const Instruction& instruction, const LdsAccess& access, bool is_write);
  [[nodiscard]] std::string json(const Kernel& kernel) const;
};

}  // namespace lkv::executor
