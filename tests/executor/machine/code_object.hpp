// A code object, loaded: its image, and each kernel's descriptor and instructions.
#pragma once

#include <vector>

#include "machine/instruction.hpp"
#include "machine/memory.hpp"

namespace lkv::executor {

class CodeObject;

struct Kernel {
  const CodeObject* owner = nullptr;
  std::string name;
  u32 lds_bytes = 0, scratch_bytes = 0, argument_bytes = 0, max_threads = 0;
  u32 rsrc1 = 0, rsrc2 = 0;  // the descriptor's COMPUTE_PGM_RSRC words
  u16 user_sgpr_kinds = 0;

  // Disassembles on first use.
  [[nodiscard]] const std::vector<Instruction>& program() const;
  // Why the executor can't start this kernel, if it can't.
  [[nodiscard]] std::string refusal() const;

  mutable std::vector<Instruction> decoded;
};

class CodeObject {
 public:
  explicit CodeObject(const void* elf);  // faults on anything but a bare code object of version 5 for our targets

  [[nodiscard]] std::vector<Instruction> disassemble(const std::string& kernel) const;

  Target target;
  ConstantMemory image;
  std::vector<Kernel> kernels;

 private:
  std::string file_;
};

}  // namespace lkv::executor
