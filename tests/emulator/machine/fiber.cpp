#include "fiber.hpp"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <new>
#include <vector>

#ifndef __x86_64__
#error "The emulator's context switch is written for x86-64"
#endif

// Saves the registers that a call preserves, leaves the stack pointer in *from, and returns on the stack `to`.
extern "C" void lkv_switch_stack(void** from, void* to);
asm(R"(
  .pushsection .text
  .type lkv_switch_stack, @function
lkv_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace lkv::emulator {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kStackBytes = size_t{128} << 10;
constexpr int kSavedRegisters = 6;

// Mapping a stack costs more than most threads' work.
std::vector<GuardedMemory*>& spare_stacks() {
  static auto* stacks = new std::vector<GuardedMemory*>;
  return *stacks;
}

}  // namespace

GuardedMemory::GuardedMemory(size_t bytes) : bytes_((bytes + kPage - 1) / kPage * kPage) {
  void* mapping = mmap(nullptr, bytes_ + 2 * kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  end_ = static_cast<uint8_t*>(mapping) + kPage + bytes_;
  if (mprotect(end_ - bytes_, bytes_, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
}

GuardedMemory::~GuardedMemory() { munmap(end_ - bytes_ - kPage, bytes_ + 2 * kPage); }

Fiber::Fiber() {
  if (spare_stacks().empty()) spare_stacks().push_back(new GuardedMemory(kStackBytes));
  stack_ = spare_stacks().back();
  spare_stacks().pop_back();
}

Fiber::~Fiber() { spare_stacks().push_back(stack_); }

void Fiber::start(void (*entry)()) {
  ASAN_UNPOISON_MEMORY_REGION(stack_->end() - kStackBytes, kStackBytes);  // its last thread never returned
  // Stacks that all began at the same offset in a page would compete for the same cache sets.
  const size_t stagger = reinterpret_cast<uintptr_t>(stack_->end()) / kPage / 2 % 61 * 64;
  auto** top = reinterpret_cast<void**>(stack_->end() - stagger);
  top[-1] = nullptr;  // entry's return address
  top[-2] = reinterpret_cast<void*>(entry);
  mine_ = static_cast<void*>(top - 2 - kSavedRegisters);
}

void Fiber::resume() { lkv_switch_stack(&resumer_, mine_); }
void Fiber::suspend() { lkv_switch_stack(&mine_, resumer_); }

}  // namespace lkv::emulator
