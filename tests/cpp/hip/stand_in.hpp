// Owners of the stand-in's streams and graphs, and a small decode call through the C++ header.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <memory>
#include <thread>
#include <vector>

#include "core/format/codec.hpp"
#include "latentkv/latentkv.hpp"
#include "runtime/hip.hpp"
#include "runtime/hooks.hpp"

namespace lkv::test {

// Memory is freed in the background.
inline bool allocations_fall_to(int count) {
  for (int tries = 0; tries < 2000 && executor::live_allocations() > count; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return executor::live_allocations() == count;
}

using Executable = std::shared_ptr<hipGraphExec>;

class OwnStream {
 public:
  OwnStream() { EXPECT_EQ(hipStreamCreateWithFlags(&handle_, 0), hipSuccess); }
  OwnStream(const OwnStream&) = delete;
  OwnStream& operator=(const OwnStream&) = delete;
  ~OwnStream() { hipStreamDestroy(handle_); }

  [[nodiscard]] hipStream_t handle() const { return handle_; }

  void follow(const OwnStream& other) const {
    hipEvent_t event = nullptr;
    EXPECT_EQ(hipEventCreate(&event), hipSuccess);
    EXPECT_EQ(hipEventRecord(event, other.handle_), hipSuccess);
    EXPECT_EQ(hipStreamWaitEvent(handle_, event, 0), hipSuccess);
    hipEventDestroy(event);
  }

  // As PyTorch does it: in the strictest mode, and only the executable is kept.
  template <class Calls>
  Executable capture(const Calls& calls) const {
    hipGraph_t graph = nullptr;
    hipGraphExec_t executable = nullptr;
    EXPECT_EQ(hipStreamBeginCapture(handle_, hipStreamCaptureModeGlobal), hipSuccess);
    calls();
    EXPECT_EQ(hipStreamEndCapture(handle_, &graph), hipSuccess);
    EXPECT_EQ(hipGraphInstantiateWithFlags(&executable, graph, 0), hipSuccess);
    hipGraphDestroy(graph);
    return {executable, hipGraphExecDestroy};
  }

  void replay(const Executable& executable) const { EXPECT_EQ(hipGraphLaunch(executable.get(), handle_), hipSuccess); }

 private:
  hipStream_t handle_ = nullptr;
};

// One request, long enough to be split. The query is zero and token t's values are t, so the output is their mean.
struct MeanCall {
  static constexpr int kTokens = 256;
  static constexpr int kHeads = 2;
  static constexpr uint16_t kUnwritten = 0x1234;

  explicit MeanCall(lkv_device on = latentkv::hip()) : device(on) {
    for (size_t i = 0; i < rows.size(); ++i) rows[i] = to_bf16(static_cast<float>(static_cast<int>(i / 576)));
  }

  [[nodiscard]] latentkv::Cache cache() const {
    lkv_cache fields{};
    fields.data = latentkv::tensor(rows.data(), LKV_BFLOAT16, {1, kTokens, 576}, device);
    return latentkv::Cache(fields);
  }

  [[nodiscard]] lkv_decode_args args(void* stream = nullptr) const {
    lkv_decode_args args{};
    args.q = latentkv::tensor(q.data(), LKV_BFLOAT16, {1, 1, kHeads, 576}, device);
    args.out = latentkv::tensor(out.data(), LKV_BFLOAT16, {1, 1, kHeads, 512}, device);
    args.block_table = latentkv::tensor(&page, LKV_INT32, {1, 1}, device);
    args.seq_lens = latentkv::tensor(&length, LKV_INT32, {1}, device);
    args.stream = stream;
    args.sm_scale = 1;
    return args;
  }

  void run(void* stream = nullptr) const { latentkv::decode(cache(), args(stream)); }

  [[nodiscard]] bool is_right() const { return holds(to_bf16(static_cast<float>(length - 1) / 2)); }
  [[nodiscard]] bool is_unwritten() const { return holds(kUnwritten); }
  [[nodiscard]] bool holds(uint16_t code) const { return std::ranges::count(out, code) == std::ssize(out); }

  lkv_device device;
  std::vector<uint16_t> rows = std::vector<uint16_t>(kTokens * 576);
  std::vector<uint16_t> q = std::vector<uint16_t>(kHeads * 576);
  std::vector<uint16_t> out = std::vector<uint16_t>(kHeads * 512, kUnwritten);
  int32_t page = 0;
  int32_t length = kTokens;
};

}  // namespace lkv::test
