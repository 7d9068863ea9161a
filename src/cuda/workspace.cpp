#include "cuda/workspace.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <map>
#include <mutex>
#include <tuple>

namespace lkv::cuda {
namespace {

constexpr size_t kLeastBytes = size_t{2} << 20;  // the driver's own unit of allocation

struct Entry {
  std::mutex mutex;
  void* memory = nullptr;
  size_t bytes = 0;
};

// A device, a stream, and the host thread where the stream's handle alone doesn't tell which is meant.
using Key = std::tuple<int32_t, cudaStream_t, uint64_t>;

Key key_of(int32_t device, cudaStream_t stream) {
  if (stream == cudaStreamLegacy) return {device, nullptr, 0};
  if (stream != cudaStreamPerThread) return {device, stream, 0};
  static std::atomic<uint64_t> threads{0};
  thread_local const uint64_t thread = ++threads;
  return {device, stream, thread};
}

Entry& entry_of(const Key& key) {
  static std::mutex mutex;
  static auto* const entries = new std::map<Key, Entry>;  // never destroyed: threads may outlive main
  const std::scoped_lock lock(mutex);
  return (*entries)[key];
}

// The caller's stream may be capturing, and then would run the zeroing only as part of that one graph.
cudaError_t zero_counters_now(void* memory) {
  cudaStream_t stream = nullptr;
  cudaError_t error = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  if (error != cudaSuccess) return error;
  error = cudaMemsetAsync(memory, 0, kCounterBytes, stream);
  if (error == cudaSuccess) error = cudaStreamSynchronize(stream);
  cudaStreamDestroy(stream);
  return error;
}

// The outgrown memory stays allocated: a graph may hold its address, and freeing would wait for the GPU. Sizes double,
// so all of it together is less than the new block.
void grow(Entry& entry, size_t bytes) {
  const RelaxedCapture relaxed;
  const size_t rounded = std::bit_ceil(std::max(bytes, kLeastBytes));
  void* memory = nullptr;
  check(cudaMalloc(&memory, rounded), "allocate a workspace");
  const cudaError_t error = zero_counters_now(memory);
  if (error != cudaSuccess) cudaFree(memory);
  check(error, "zero a workspace's counters");
  entry.memory = memory;
  entry.bytes = rounded;
}

}  // namespace

void* own_workspace(size_t bytes, const DeviceInfo& device, cudaStream_t stream) {
  Entry& entry = entry_of(key_of(device.index, stream));
  const std::scoped_lock lock(entry.mutex);
  if (entry.bytes < bytes) grow(entry, bytes);
  return entry.memory;
}

}  // namespace lkv::cuda
