// Global memory, which is the host's, and which addresses in it are valid.
#pragma once

#include <vector>

#include "machine/basics.hpp"

namespace lkv::executor {

struct Range {
  u64 begin = 0, end = 0;

  Range() = default;
  Range(u64 first, u64 last) : begin(first), end(last) {}
  Range(const void* start, size_t bytes) : begin(reinterpret_cast<u64>(start)), end(begin + bytes) {}
  [[nodiscard]] bool holds(u64 address, u64 bytes) const {
    return address >= begin && address < end && bytes <= end - address;
  }
};

// Device allocations start as poison, lie apart, and never get an earlier one's address.
void* allocate(size_t bytes);
bool release(void* memory);  // false if it is not a live allocation

// An allocation that kernels may only read, for their arguments and their code object's image.
class ConstantMemory {
 public:
  explicit ConstantMemory(const std::vector<u8>& bytes);
  ~ConstantMemory() { release(memory_); }
  ConstantMemory(const ConstantMemory&) = delete;
  ConstantMemory& operator=(const ConstantMemory&) = delete;

  [[nodiscard]] u64 address() const { return reinterpret_cast<u64>(memory_); }

 private:
  void* memory_;
};

// All mapped host memory is valid, except while some is registered: then only that is.
bool register_host_memory(void* memory, size_t bytes);
bool unregister_host_memory(void* memory);

// The valid range around an access, or an empty one.
Range valid_range(u64 address, u64 bytes);

// Global memory as one launch sees it.
class GlobalMemory {
 public:
  u8* at(u64 address, u32 bytes, int lane) {
    const u32 alignment = bytes < 4 ? bytes : 4;
    if (!recent_.holds(address, bytes) || (address & (alignment - 1)) != 0) look_up(address, bytes, lane);
    return reinterpret_cast<u8*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

 private:
  void look_up(u64 address, u32 bytes, int lane);

  Range recent_;
};

// Calls `work`, and turns an access to unmapped memory into a Fault. No destructor inside `work` runs in that case.
void catch_unmapped_accesses(void (*work)(void*), void* context);

}  // namespace lkv::executor
