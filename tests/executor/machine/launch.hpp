// Runs a kernel: its blocks one after another, and each wave alone up to its next barrier.
#pragma once

#include "machine/code_object.hpp"
#include "machine/counts.hpp"

namespace lkv::executor {

struct Launch {
  const Kernel* kernel;
  u32 blocks[3], threads[3];
  u32 dynamic_lds_bytes;
  std::vector<u8> arguments;
  // Instructions that start like this get a wrong lane layout, as on a card that differs from our guess.
  std::string wrong_mnemonic;
};

// Why a card would refuse this launch, if it would.
std::string objection_to(const Launch& launch);

// Throws a Fault that names the kernel, block, wave and instruction. `counts` may be null. One launch runs at a time.
void execute(const Launch& launch, Counts* counts);

}  // namespace lkv::executor
