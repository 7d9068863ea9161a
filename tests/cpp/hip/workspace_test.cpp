// The library's own workspaces on AMD. tests/emulator/workspace_test.cpp has more cases of the logic that CUDA shares.
#include "hip/workspace/workspace.hpp"

#include <array>
#include <deque>
#include <set>

#include "core/backend.hpp"
#include "new_process.hpp"
#include "stand_in.hpp"

namespace lkv::test {
namespace {

constexpr size_t kBytes = size_t{8} << 20;  // more than any other test asks for

// Like a kernel, the copy fails if its workspace has been freed.
void* call_on(void* stream, size_t bytes = kBytes) {
  static constexpr uint8_t kByte = 1;
  void* memory = nullptr;
  hip::with_own_workspace(bytes, hip::device_info(0), static_cast<hip::Stream>(stream), [&](void* workspace) {
    memory = workspace;
    EXPECT_EQ(hipMemcpyAsync(static_cast<uint8_t*>(workspace) + bytes - 1, &kByte, 1, hipMemcpyHostToDevice,
                             static_cast<hipStream_t>(stream)),
              hipSuccess);
  });
  return memory;
}

// Each test starts and ends with the one workspace that a device keeps.
class HipWorkspaces : public testing::Test {
 protected:
  void SetUp() override {
    MeanCall().run();
    call_on(nullptr);
    ASSERT_TRUE(allocations_fall_to(1));
  }
  void TearDown() override {
    graph_pool_query = nullptr;
    EXPECT_TRUE(allocations_fall_to(1));
  }
};

TEST_F(HipWorkspaces, BusyStreamsShareNone) {
  const std::array<OwnStream, 20> streams;
  std::set<void*> distinct;
  for (const OwnStream& stream : streams) {
    executor::set_busy(stream.handle(), true);
    void* first = call_on(stream.handle());
    EXPECT_EQ(call_on(stream.handle()), first);
    distinct.insert(first);
  }
  EXPECT_EQ(distinct.size(), streams.size());
  EXPECT_EQ(executor::live_allocations(), std::ssize(streams));
}

TEST_F(HipWorkspaces, IdleStreamsShareOne) {
  const std::array<OwnStream, 20> streams;
  for (const OwnStream& stream : streams) call_on(stream.handle());
  EXPECT_EQ(executor::live_allocations(), 1);
}

TEST_F(HipWorkspaces, EachThreadsOwnStreamIsAnotherStream) {
  auto* const own_stream = bits_as<void*>(hip::kStreamPerThread);
  executor::set_busy(own_stream, true);
  void* mine = call_on(own_stream);
  std::thread([&] { EXPECT_NE(call_on(own_stream), mine); }).join();
  executor::set_busy(own_stream, false);
}

TEST_F(HipWorkspaces, ACallThatFailsMayHaveLaunched) {
  const OwnStream stream;
  executor::set_busy(stream.handle(), true);
  void* lent = nullptr;
  const auto use = [&](void* workspace) {
    lent = workspace;
    throw std::runtime_error("refused");
  };
  const auto on = bits_as<hip::Stream>(stream.handle());
  EXPECT_EQ(failure_of([&] { hip::with_own_workspace(kBytes, hip::device_info(0), on, use); }), "refused");
  EXPECT_NE(call_on(nullptr), lent);
}

TEST_F(HipWorkspaces, AGraphsLastsAsLongAsItsExecutable) {
  const OwnStream stream;
  std::set<void*> distinct{call_on(stream.handle())};
  const Executable kept = stream.capture([&] { distinct.insert(call_on(stream.handle())); });
  Executable dropped = stream.capture([&] { distinct.insert(call_on(stream.handle())); });
  EXPECT_EQ(distinct.size(), 3U);
  dropped.reset();
  EXPECT_TRUE(allocations_fall_to(2));
  stream.replay(kept);
}

TEST_F(HipWorkspaces, OnlyCallsThatAGraphOrdersShareOne) {
  const OwnStream trunk;
  const OwnStream branch;
  const Executable graph = trunk.capture([&] {
    void* first = call_on(trunk.handle());
    branch.follow(trunk);
    EXPECT_EQ(call_on(trunk.handle()), first);
    void* second = call_on(branch.handle());
    EXPECT_NE(second, first);
    EXPECT_EQ(call_on(branch.handle()), second);
    trunk.follow(branch);
    call_on(trunk.handle());
  });
  EXPECT_EQ(executor::live_allocations(), 3);
  trunk.replay(graph);
}

TEST_F(HipWorkspaces, GraphsOfOnePoolShare) {
  graph_pool_query = [](lkv_device device, void* /*stream*/) -> uint64_t {
    return device.type == LKV_DEVICE_HIP ? 7 : 0;
  };
  const OwnStream stream;
  std::deque<Executable> graphs(10);
  for (Executable& graph : graphs) graph = stream.capture([&] { call_on(stream.handle()); });
  EXPECT_EQ(executor::live_allocations(), 2);
}

TEST_F(HipWorkspaces, FreeingOneDoesNotEndACapture) {
  const OwnStream stream;
  Executable earlier = stream.capture([&] { call_on(stream.handle()); });
  stream.replay(stream.capture([&] {
    call_on(stream.handle());
    earlier.reset();
    EXPECT_TRUE(allocations_fall_to(2));
  }));
}

TEST_F(HipWorkspaces, ThreadsOnOneStreamEachGetTheirOwnResult) {
  std::vector<std::jthread> threads;
  for (const int32_t length : {256, 200, 130, 66}) {
    threads.emplace_back([length] {
      for (int i = 0; i < 3; ++i) {
        MeanCall call;
        call.length = length;
        call.run();
        EXPECT_TRUE(call.is_right()) << length;
      }
    });
  }
}

}  // namespace
}  // namespace lkv::test
