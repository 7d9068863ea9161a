// Allocations and copies.
#include "machine/memory.hpp"

#include <cstring>

#include "runtime/hooks.hpp"
#include "runtime/state.hpp"

using namespace lkv::executor;

namespace {

int device_allocations = 0;

void* allocate_for(const char* call, size_t bytes) {
  require_no_capture(call);
  void* memory = allocate(bytes);
  require(memory != nullptr, hipErrorOutOfMemory, "out of memory");
  return memory;
}

void release_for(const char* call, void* memory) {
  require_no_capture(call);
  finish_all_work();
  require(release(memory), hipErrorInvalidValue, format("%p is not a live allocation", memory));
}

void require_valid(const void* memory, size_t bytes) {
  require(valid_range(reinterpret_cast<u64>(memory), bytes).end != 0, hipErrorInvalidValue,
          format("a copy of %zu bytes at %p is outside every allocation", bytes, memory));
}

}  // namespace

int lkv::executor::live_allocations() {
  int count = 0;
  api_call([&] { count = device_allocations; });
  return count;
}

hipError_t hipMalloc(void** memory, size_t bytes) {
  return api_call([&] { *memory = allocate_for("hipMalloc", bytes), ++device_allocations; });
}

hipError_t hipFree(void* memory) {
  return memory == nullptr ? hipSuccess : api_call([&] { release_for("hipFree", memory), --device_allocations; });
}

hipError_t hipHostMalloc(void** memory, size_t bytes, unsigned /*flags*/) {
  return api_call([&] { *memory = allocate_for("hipHostMalloc", bytes); });
}

hipError_t hipHostFree(void* memory) {
  return memory == nullptr ? hipSuccess : api_call([&] { release_for("hipHostFree", memory); });
}

hipError_t hipHostRegister(void* memory, size_t bytes, unsigned /*flags*/) {
  return api_call([&] { require(register_host_memory(memory, bytes), hipErrorInvalidValue, "already registered"); });
}

hipError_t hipHostUnregister(void* memory) {
  return api_call([&] { require(unregister_host_memory(memory), hipErrorInvalidValue, "not registered"); });
}

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
  return api_call([&] {
    submit(stream, [=] {
      require_valid(kind == hipMemcpyDeviceToHost ? from : to, bytes);
      std::memcpy(to, from, bytes);
    });
  });
}
