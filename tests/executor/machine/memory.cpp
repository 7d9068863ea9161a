#include "machine/memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <csetjmp>
#include <csignal>
#include <cstring>
#include <map>

namespace lkv::executor {
namespace {

constexpr u64 kArenaBytes = u64{1} << 40, kGapBytes = 1 << 16;
constexpr int kReserve = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

using Ranges = std::map<u64, u64>;  // from begin to end

struct AddressSpace {
  u8* arena = static_cast<u8*>(mmap(nullptr, kArenaBytes, PROT_NONE, kReserve, -1, 0));
  u64 used = kGapBytes;
  Ranges allocations, registered;
};

// Never destroyed, since a client may free memory while the process exits.
AddressSpace& address_space() {
  static auto* const space = new AddressSpace;
  return *space;
}

u64 with_gap(u64 bytes) { return (bytes + 2 * kGapBytes - 1) / kGapBytes * kGapBytes; }

Range range_before(const Ranges& ranges, u64 address) {
  const auto next = ranges.upper_bound(address);
  return next == ranges.begin() ? Range() : Range(std::prev(next)->first, std::prev(next)->second);
}

sigjmp_buf* escape = nullptr;
pid_t guarded_thread = 0;
void* volatile unmapped_address = nullptr;
struct sigaction outer_handler;

void on_segmentation_fault(int /*signal*/, siginfo_t* info, void* /*context*/) {
  if (gettid() != guarded_thread) {  // another thread's, which then recurs and gets the process's own handler
    sigaction(SIGSEGV, &outer_handler, nullptr);
    return;
  }
  unmapped_address = info->si_addr;
  siglongjmp(*escape, 1);
}

struct HandlerScope {
  explicit HandlerScope(sigjmp_buf* target) {
    struct sigaction handler = {};
    handler.sa_sigaction = on_segmentation_fault;
    handler.sa_flags = SA_SIGINFO;
    escape = target, guarded_thread = gettid();
    sigaction(SIGSEGV, &handler, &outer_handler);
  }
  ~HandlerScope() { sigaction(SIGSEGV, &outer_handler, nullptr); }
};

}  // namespace

void* allocate(size_t bytes) {
  AddressSpace& space = address_space();
  if (space.arena == MAP_FAILED || bytes > kArenaBytes || with_gap(bytes) > kArenaBytes - space.used) return nullptr;
  u8* memory = space.arena + space.used;
  if (mprotect(memory, bytes, PROT_READ | PROT_WRITE) != 0) return nullptr;
  space.used += with_gap(bytes);
  std::memset(memory, kPoison, bytes);
  const Range range(memory, bytes);
  space.allocations[range.begin] = range.end;
  return memory;
}

bool release(void* memory) {
  const auto allocation = address_space().allocations.extract(reinterpret_cast<u64>(memory));
  if (allocation.empty()) return false;
  return mmap(memory, with_gap(allocation.mapped() - allocation.key()), PROT_NONE, kReserve | MAP_FIXED, -1, 0) ==
         memory;
}

ConstantMemory::ConstantMemory(const std::vector<u8>& bytes) : memory_(allocate(bytes.size())) {
  if (memory_ == nullptr) fault("out of memory");
  std::copy(bytes.begin(), bytes.end(), static_cast<u8*>(memory_));
  mprotect(memory_, bytes.size(), PROT_READ);
}

bool register_host_memory(void* memory, size_t bytes) {
  const Range range(memory, bytes);
  return address_space().registered.emplace(range.begin, range.end).second;
}

bool unregister_host_memory(void* memory) { return address_space().registered.erase(reinterpret_cast<u64>(memory)); }

Range valid_range(u64 address, u64 bytes) {
  const AddressSpace& space = address_space();
  const Range arena(space.arena, kArenaBytes);
  Range range = address < arena.begin ? Range(u64{0}, arena.begin) : Range(arena.end, ~u64{0});
  if (!space.registered.empty()) range = range_before(space.registered, address);
  if (arena.holds(address, 1)) range = range_before(space.allocations, address);
  return range.holds(address, bytes) ? range : Range();
}

void GlobalMemory::look_up(u64 address, u32 bytes, int lane) {
  if (address % std::min(bytes, 4U) != 0)
    fault("a misaligned address: lane %d touches %u bytes at %#lx", lane, bytes, address);
  recent_ = valid_range(address, bytes);
  if (!recent_.holds(address, bytes))
    fault("a stray address: lane %d touches %u bytes at %#lx, outside every allocation", lane, bytes, address);
}

void catch_unmapped_accesses(void (*work)(void*), void* context) {
  sigjmp_buf target;
  const HandlerScope scope(&target);
  if (sigsetjmp(target, 1) != 0) fault("a stray address: %p is not mapped for this access", unmapped_address);
  work(context);
}

}  // namespace lkv::executor
