#include "cpu/arena.hpp"

#include <memory>

#include "core/backend.hpp"

namespace lkv::cpu {

uint8_t* memory_of_this_caller(size_t bytes) {
  struct Release {
    void operator()(void* memory) const { backend().free(memory, 0); }
  };
  thread_local std::unique_ptr<void, Release> memory;
  thread_local size_t capacity = 0;
  if (bytes > capacity) {
    memory.reset(backend().allocate(bytes, 0));
    capacity = bytes;
  }
  return static_cast<uint8_t*>(memory.get());
}

}  // namespace lkv::cpu
