// Which instruction set and kernel a call takes.
#pragma once

#include <string>
#include <vector>

#include "core/backend.hpp"
#include "cpu/routines.hpp"

namespace lkv::cpu {

struct InstructionSet {
  const char* name;
  bool present;  // on this machine
  const Routines* routines;
  const DecodeKernel* bf16_kernel;  // null where the set has no bf16 product
  const IndexKernel* indexer;
};

// The sets of this build, best first.
const std::vector<InstructionSet>& instruction_sets();

// The set that LATENTKV_CPU_ISA names, or else the best one present. Fails if the name is unknown or the set absent.
const InstructionSet& chosen_set();

const DecodeKernel& choose_kernel(const InstructionSet& set, const Problem& problem);
KernelChoice explain_kernel(const InstructionSet& set, const Problem& problem);

}  // namespace lkv::cpu
