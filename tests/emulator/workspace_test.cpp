// The library's own workspaces. The emulator's device memory is the host's, so a test can look inside them.
#include "cuda/workspace.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <thread>

namespace lkv::cuda {
namespace {

uint8_t* memory_for(cudaStream_t stream, size_t bytes = kCounterBytes) {
  return static_cast<uint8_t*>(own_workspace(bytes, device_info(0), stream));
}

cudaStream_t handle(int& unique) { return reinterpret_cast<cudaStream_t>(&unique); }

TEST(Workspace, EachStreamHasItsOwn) {
  static int first = 0;
  static int second = 0;
  EXPECT_EQ(memory_for(handle(first)), memory_for(handle(first)));
  EXPECT_NE(memory_for(handle(first)), memory_for(handle(second)));
  EXPECT_EQ(memory_for(nullptr), memory_for(cudaStreamLegacy));
}

TEST(Workspace, ThePerThreadHandleMeansAnotherStreamInEachThread) {
  uint8_t* per_thread = nullptr;
  uint8_t* legacy = nullptr;
  std::thread([&] {
    per_thread = memory_for(cudaStreamPerThread);
    legacy = memory_for(nullptr);
  }).join();
  EXPECT_NE(per_thread, memory_for(cudaStreamPerThread));
  EXPECT_EQ(legacy, memory_for(nullptr));
}

TEST(Workspace, GrowingZeroesNewCountersAndKeepsTheOldMemory) {
  static int stream = 0;
  uint8_t* before = memory_for(handle(stream), kCounterBytes + 1);
  before[kCounterBytes] = 42;
  uint8_t* after = memory_for(handle(stream), size_t{5} << 20);
  EXPECT_NE(after, before);
  EXPECT_EQ(std::count(after, after + kCounterBytes, 0), kCounterBytes);
  EXPECT_EQ(before[kCounterBytes], 42);
  EXPECT_EQ(memory_for(handle(stream)), after);
}

}  // namespace
}  // namespace lkv::cuda
