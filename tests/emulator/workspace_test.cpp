// The library's own workspaces. The emulator's device memory is the host's, so a test can look inside them.
#include "cuda/workspace/workspace.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <optional>
#include <set>
#include <thread>

#include "core/backend.hpp"
#include "emulator/streams.hpp"

namespace lkv::cuda {
namespace {

uint64_t pool_of_next_capture = 0;

uint8_t* call_on(CUstream_st& stream, size_t bytes = 2 * kCounterBytes) {
  uint8_t* memory = nullptr;
  with_own_workspace(bytes, device_info(0), &stream, [&](void* workspace) {
    memory = static_cast<uint8_t*>(workspace);
    EXPECT_EQ(std::count(memory, memory + kCounterBytes, 0), kCounterBytes);
    memory[bytes - 1] = 1;
    if (stream.capturing != nullptr) stream.capture_node();
  });
  return memory;
}

CUstream_st capture_into(CUgraph_st& graph) {
  CUstream_st stream;
  stream.capturing = &graph;
  return stream;
}

// Memory is freed in the background.
bool allocations_fall_to(int count) {
  for (int tries = 0; tries < 2000 && emulator::pooled_allocations() > count; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return emulator::pooled_allocations() == count;
}

// Each test starts and ends with the one workspace that a device keeps.
class Workspaces : public testing::Test {
 protected:
  void SetUp() override {
    CUstream_st stream;
    call_on(stream);
    pool_of_next_capture = 0;
    graph_pool_query = [](lkv_device /*device*/, void* /*stream*/) { return pool_of_next_capture; };
  }
  void TearDown() override { EXPECT_TRUE(allocations_fall_to(1)); }
};

TEST_F(Workspaces, BusyStreamsShareNone) {
  std::vector<CUstream_st> streams(40);
  std::set<uint8_t*> distinct;
  for (CUstream_st& stream : streams) {
    *stream.busy = true;
    distinct.insert(call_on(stream));
    EXPECT_TRUE(distinct.contains(call_on(stream)));
  }
  EXPECT_EQ(distinct.size(), streams.size());
  EXPECT_EQ(emulator::pooled_allocations(), std::ssize(streams));
  for (CUstream_st& stream : streams) *stream.busy = false;
}

TEST_F(Workspaces, AStreamThatGetsAnEndedOnesHandleIsAnotherStream) {
  std::optional<CUstream_st> stream(std::in_place);
  const auto first_is_busy = stream->busy;
  *first_is_busy = true;
  uint8_t* first = call_on(*stream);
  stream.emplace();
  EXPECT_NE(call_on(*stream), first);
  *first_is_busy = false;
}

TEST_F(Workspaces, IdleStreamsShareOne) {
  std::vector<CUstream_st> streams(40);
  for (CUstream_st& stream : streams) call_on(stream);
  EXPECT_EQ(emulator::pooled_allocations(), 1);
}

TEST_F(Workspaces, ACallThatIsStillLaunchingKeepsItsOwn) {
  CUstream_st stream;
  with_own_workspace(kCounterBytes, device_info(0), &stream, [&](void* outer) { EXPECT_NE(call_on(stream), outer); });
}

TEST_F(Workspaces, GraphsShareNoneWithEachOtherOrWithTheirStream) {
  CUgraph_st first;
  CUgraph_st second;
  CUstream_st stream = capture_into(first);
  std::set<uint8_t*> distinct{call_on(stream)};
  stream.capturing = &second;
  stream.last_nodes.clear();
  distinct.insert(call_on(stream));
  stream.capturing = nullptr;
  distinct.insert(call_on(stream));
  EXPECT_EQ(distinct.size(), 3U);
}

TEST_F(Workspaces, OnlyCallsThatAGraphOrdersShareOne) {
  CUgraph_st graph;
  CUstream_st trunk = capture_into(graph);
  uint8_t* first = call_on(trunk);
  trunk.capture_node();
  CUstream_st branch = trunk;
  EXPECT_EQ(call_on(trunk), first);
  uint8_t* second = call_on(branch);
  EXPECT_NE(second, first);
  EXPECT_EQ(call_on(branch), second);
  trunk.last_nodes.push_back(branch.last_nodes[0]);
  call_on(trunk);
  EXPECT_EQ(emulator::pooled_allocations(), 3);
}

TEST_F(Workspaces, AGraphKeepsWhatItOutgrows) {
  CUgraph_st graph;
  CUstream_st stream = capture_into(graph);
  uint8_t* small = call_on(stream);
  uint8_t* large = call_on(stream, size_t{5} << 20);
  EXPECT_NE(large, small);
  EXPECT_EQ(call_on(stream), large);
  EXPECT_EQ(emulator::pooled_allocations(), 3);
}

TEST_F(Workspaces, GraphsOfOnePoolShareUntilTheLastIsGone) {
  std::deque<CUgraph_st> graphs(30);
  std::set<uint8_t*> distinct;
  for (CUgraph_st& graph : graphs) {
    pool_of_next_capture = &graph == &graphs.front() ? 8 : 7;
    CUstream_st trunk = capture_into(graph);
    CUstream_st branch = trunk;
    distinct.insert({call_on(trunk), call_on(branch)});
  }
  EXPECT_EQ(distinct.size(), 4U);
  while (graphs.size() > 1) graphs.pop_front();
  EXPECT_TRUE(allocations_fall_to(3));
}

}  // namespace
}  // namespace lkv::cuda
