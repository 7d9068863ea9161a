#include "machine/launch.hpp"

#include <algorithm>
#include <cfenv>

#include "machine/coherence.hpp"
#include "machine/memory.hpp"

namespace lkv::executor {
namespace {

// The start of the 256 bytes that follow the arguments of a kernel that asks for its grid's shape.
struct HiddenArguments {
  u32 blocks[3];
  u16 threads[3];
  u16 remainders[3];
};
constexpr size_t kHiddenBytes = 256;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }
u64 product(const u32 (&sizes)[3]) { return u64{sizes[0]} * sizes[1] * sizes[2]; }

bool has_hidden_arguments(const Launch& launch) {
  return launch.kernel->argument_bytes == round_up(launch.arguments.size(), 8) + kHiddenBytes;
}

// The compiler may widen a load of the last arguments, up to the segment's alignment.
std::vector<u8> argument_segment(const Launch& launch) {
  std::vector<u8> segment = launch.arguments;
  segment.resize(round_up(launch.kernel->argument_bytes, 64), kPoison);
  if (has_hidden_arguments(launch)) {
    HiddenArguments hidden = {};
    std::copy_n(launch.blocks, 3, hidden.blocks);
    std::copy_n(launch.threads, 3, hidden.threads);
    std::memcpy(&segment[round_up(launch.arguments.size(), 8)], &hidden, sizeof hidden);
  }
  return segment;
}

int smallest_lds_write(const std::vector<Instruction>& program) {
  int bytes = 4;
  for (const Instruction& instruction : program)
    if (instruction.opcode != nullptr && instruction.text.starts_with("ds_write"))
      bytes = std::min<int>(bytes, instruction.opcode->bytes);
  return bytes;
}

std::bitset<kVectorRegisters> vector_registers_of(const std::vector<Instruction>& program) {
  std::bitset<kVectorRegisters> used;
  for (const Instruction& instruction : program)
    for (const Operand& operand : instruction.operands)
      for (int i = 0; operand.kind == Operand::kVector && i < operand.count; ++i) used.set(operand.first + i);
  return used;
}

void check_operands_have_landed(const Wave& wave, const Instruction& instruction) {
  for (int i = 0; i < instruction.operand_count; ++i) {
    const Operand& operand = instruction.operands[i];
    for (int reg = operand.first; reg < operand.first + operand.count; ++reg) {
      if (operand.kind == Operand::kScalar) {
        if (wave.loading_scalars[reg]) fault("a missing s_waitcnt lgkmcnt(0): s%d is still being loaded", reg);
        continue;
      }
      for (const Queue queue : {kLdsQueue, kVectorMemoryQueue}) {
        if (wave.register_tickets[queue][reg] <= wave.queues[queue].retired) continue;
        if (i == 0 && instruction.fills_from == queue) continue;  // loads of one queue land in order
        fault("a missing s_waitcnt %s: %c%d is still being loaded", queue == kLdsQueue ? "lgkmcnt" : "vmcnt",
              reg < kFirstAgpr ? 'v' : 'a', reg % kFirstAgpr);
      }
    }
  }
}

void misplace_result(Wave& wave, const Instruction& instruction) {
  if (instruction.operands[0].kind != Operand::kVector) return;
  u32* lanes = wave.v[instruction.operands[0].first];
  std::rotate(lanes, lanes + 1, lanes + kLanes);
}

class Run {
 public:
  Run(const Launch& launch, Counts* counts, bool backwards)
      : launch_(launch),
        kernel_(*launch.kernel),
        program_(kernel_.program()),
        counts_(counts),
        backwards_(backwards),
        wave_count_((product(launch.threads) + kLanes - 1) / kLanes),
        used_registers_(vector_registers_of(program_)),
        arguments_(argument_segment(launch)),

        lds_(kernel_.lds_bytes + launch.dynamic_lds_bytes, wave_count_, smallest_lds_write(program_)) {}

  void run_grid() {
    const u64 blocks = product(launch_.blocks);
    for (u64 i = 0; i < blocks; ++i) {
      block_ = backwards_ ? blocks - 1 - i : i;
      run_block();
    }
  }

  [[nodiscard]] std::string where() const {
    const Instruction& instruction = *std::min(next_[wave_], &program_.back());
    return format("%s on %s, block %lu, wave %d, at %#lx `%s`", kernel_.name.c_str(), name_of(kernel_.owner->target),
                  block_, wave_, instruction.address, instruction.text.c_str());
  }

 private:
  void run_block() {
    static Wave waves[kMaxWaves];
    lds_.start_block();
    writers_.start_block(block_);
    if (counts_ != nullptr) counts_->block = block_;
    for (int i = 0; i < wave_count_; ++i) start_wave(waves[i], i);
    for (bool waiting = true; waiting;) {
      waiting = false;
      for (int i = 0; i < wave_count_; ++i) {
        wave_ = backwards_ ? wave_count_ - 1 - i : i;
        if (waves[wave_].state != Wave::kEnded) run_to_barrier(waves[wave_], next_[wave_]);
        waiting |= waves[wave_].state == Wave::kAtBarrier;
      }
      for (int i = 0; i < wave_count_; ++i) lds_.pass_barrier(waves[i]);
    }
  }

  void start_wave(Wave& wave, int index) {
    wave.target = kernel_.owner->target, wave.image = kernel_.owner->image.address();
    wave.lds = &lds_, wave.memory = &memory_, wave.writers = &writers_, wave.counts = counts_;
    wave.index = index, wave.state = Wave::kRunning, wave.jump = 0, wave.scc = true;
    wave.queues[kLdsQueue] = wave.queues[kVectorMemoryQueue] = {};
    wave.loading_scalars.reset();
    wave.bytes_requested[0] = 0;
    std::memset(wave.register_tickets, 0, sizeof wave.register_tickets);
    std::memset(wave.s, kPoison, sizeof wave.s);
    for (int reg = 0; reg < kVectorRegisters; ++reg)
      if (used_registers_[reg]) std::memset(wave.v[reg], kPoison, sizeof wave.v[reg]);
    pass_launch_values(wave);
    next_[index] = program_.data();
  }

  // The arguments' address and the block's coordinates go in scalar registers, and the thread's in v0.
  void pass_launch_values(Wave& wave) const {
    if (kernel_.user_sgpr_kinds != 0) wave.set_pair(0, arguments_.address());
    u32 reg = kernel_.rsrc2 >> 1 & 31;
    u64 block = block_;
    for (int axis = 0; axis < 3; block /= launch_.blocks[axis++])
      if ((kernel_.rsrc2 >> (7 + axis) & 1) != 0) wave.s[reg++] = block % launch_.blocks[axis];

    const auto [width, height, depth] = launch_.threads;
    const u32 first = wave.index * kLanes, lanes = std::min<u32>(kLanes, width * height * depth - first);
    for (u32 lane = 0, thread = first; lane < lanes; ++lane, ++thread)
      wave.v[0][lane] = thread % width | thread / width % height << 10 | thread / width / height << 20;
    wave.set_pair(kExec, kAllLanes >> (kLanes - lanes));
  }

  void run_to_barrier(Wave& wave, const Instruction*& next) {
    for (wave.state = Wave::kRunning; wave.state == Wave::kRunning;) {
      if (next > &program_.back()) fault("the wave runs off the kernel's end");
      if (next->opcode == nullptr) fault("%s", next->refusal.c_str());
      check_operands_have_landed(wave, *next);
      next->opcode->run(wave, *next);
      if (!launch_.wrong_mnemonic.empty() && next->text.starts_with(launch_.wrong_mnemonic))
        misplace_result(wave, *next);
      if (counts_ != nullptr) counts_->add_execution(*next, wave.index);
      next = wave.jump == 0 ? next + 1 : instruction_at(wave.jump);
      wave.jump = 0;
    }
  }

  [[nodiscard]] const Instruction* instruction_at(u64 address) const {
    const auto found = std::partition_point(program_.begin(), program_.end(),
                                            [&](const Instruction& each) { return each.address < address; });
    if (found == program_.end() || found->address != address) fault("a jump to %#lx, outside the kernel", address);
    return &*found;
  }

  const Launch& launch_;
  const Kernel& kernel_;
  const std::vector<Instruction>& program_;
  Counts* counts_;
  bool backwards_;
  int wave_count_;
  std::bitset<kVectorRegisters> used_registers_;
  ConstantMemory arguments_;
  GlobalMemory memory_;
  Writers writers_;
  Lds lds_;
  u64 block_ = 0;
  int wave_ = 0;
  const Instruction* next_[kMaxWaves] = {};
};

// The caller may have told the CPU to flush subnormals, or to round another way.
struct DefaultFloatMode {
  std::fenv_t callers;
  DefaultFloatMode() { std::fegetenv(&callers), std::fesetenv(FE_DFL_ENV); }
  ~DefaultFloatMode() { std::fesetenv(&callers); }
};

}  // namespace

std::string objection_to(const Launch& launch) {
  const Kernel& kernel = *launch.kernel;
  const u64 threads = product(launch.threads), lds_bytes = u64{kernel.lds_bytes} + launch.dynamic_lds_bytes;
  if (threads == 0 || threads > kernel.max_threads)
    return format("a block has %lu threads, and must have from 1 to %u", threads, kernel.max_threads);
  for (int axis = 0; axis < 3; ++axis)
    if (launch.blocks[axis] == 0 || u64{launch.blocks[axis]} * launch.threads[axis] >> 32 != 0)
      return format("axis %d has %u blocks, and must have from 1 to 2^32 - 1 threads", axis, launch.blocks[axis]);
  if (lds_bytes > lds_capacity(kernel.owner->target)) return format("%lu bytes of LDS don't fit a CU", lds_bytes);
  if (round_up(launch.arguments.size(), 8) != round_up(kernel.argument_bytes, 8) && !has_hidden_arguments(launch))
    return format("it takes %u bytes of arguments, not %zu", kernel.argument_bytes, launch.arguments.size());
  return kernel.refusal();
}

void execute(const Launch& launch, Counts* counts) {
  static bool backwards = true;  // every other launch, so that a result which depends on the order shows
  backwards = !backwards;
  Run run(launch, counts, backwards);
  if (counts != nullptr) {
    counts->blocks = product(launch.blocks), counts->threads = product(launch.threads);
    counts->program = launch.kernel->program().data();
    counts->instructions.resize(launch.kernel->program().size());
  }
  try {
    const DefaultFloatMode mode;
    catch_unmapped_accesses([](void* context) { static_cast<Run*>(context)->run_grid(); }, &run);
  } catch (const Fault& found) {
    fault("%s: %s", run.where().c_str(), found.what());
  }
}

}  // namespace lkv::executor
