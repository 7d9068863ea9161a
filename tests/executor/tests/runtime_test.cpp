// The stand-in refuses what HIP refuses, and holds or captures work when told to.
#include "device.hpp"
#include "runtime/hooks.hpp"

namespace lkv::executor {
namespace {

class Runtime : public Device {
 protected:
  Runtime() : Device("tests/faults") { hipStreamCreateWithFlags(&stream, 1); }
  ~Runtime() override { hipStreamDestroy(stream); }
};
INSTANTIATE_TEST_SUITE_P(, Runtime, testing::Values("gfx950"));

TEST_P(Runtime, RefusesBadModulesAndLaunches) {
  hipModule_t module = nullptr;
  EXPECT_EQ(hipModuleLoadData(&module, image_of("tests/faults", "gfx942")), hipErrorNoBinaryForGpu);
  EXPECT_EQ(hipModuleLoadData(&module, in), hipErrorInvalidImage);
  EXPECT_TRUE(says(run("absent"), "no kernel absent"));
  EXPECT_TRUE(says(run("store_at", 65), "must have from 1 to 64"));
  EXPECT_TRUE(says(run("right_load_wait", 129), "must have from 1 to 128"));
  EXPECT_TRUE(says(run("store_at", 64, 0, 0), "has 0 blocks"));
  argument_bytes -= 8;
  EXPECT_TRUE(says(run("store_at"), "takes 24 bytes of arguments, not 16"));
}

TEST_P(Runtime, AKernelBelongsToItsDevice) {
  EXPECT_EQ(hipSetDevice(1), hipErrorInvalidDevice);
  setenv("LATENTKV_EXECUTOR_DEVICES", "2", 1);
  EXPECT_EQ(hipSetDevice(1), hipSuccess);
  EXPECT_TRUE(says(run("store_at"), "current device"));
  EXPECT_EQ(hipSetDevice(0), hipSuccess);
  unsetenv("LATENTKV_EXECUTOR_DEVICES");
}

TEST_P(Runtime, ABusyStreamHoldsItsWork) {
  set_busy(stream, true);
  EXPECT_EQ(run("store_at"), "");
  EXPECT_NE(out[0], 7U);
  EXPECT_EQ(hipStreamSynchronize(stream), hipSuccess);
  EXPECT_EQ(out[0], 7U);
}

TEST_P(Runtime, AGraphRunsOnlyWhenLaunchedAndKeepsItsUserObjects) {
  ASSERT_EQ(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal), hipSuccess);
  EXPECT_EQ(run("store_at"), "");
  hipGraph_t graph = nullptr;
  ASSERT_EQ(hipStreamEndCapture(stream, &graph), hipSuccess);
  bool destroyed = false;
  hipUserObject_t object = nullptr;
  hipUserObjectCreate(&object, &destroyed, [](void* flag) { *static_cast<bool*>(flag) = true; }, 1, 1);
  hipGraphRetainUserObject(graph, object, 1, 1);
  hipGraphExec_t executable = nullptr;
  hipGraphInstantiateWithFlags(&executable, graph, 0);
  hipGraphDestroy(graph);

  EXPECT_NE(out[0], 7U);
  EXPECT_EQ(hipGraphLaunch(executable, stream), hipSuccess);
  EXPECT_EQ(out[0], 7U);
  EXPECT_FALSE(destroyed);
  hipGraphExecDestroy(executable);
  EXPECT_TRUE(destroyed);
}

TEST_P(Runtime, OnlyARelaxedThreadMayAllocateDuringACapture) {
  hipStreamCaptureMode mode = hipStreamCaptureModeRelaxed;
  ASSERT_EQ(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal), hipSuccess);
  hipThreadExchangeStreamCaptureMode(&mode);
  EXPECT_EQ(hipFree(allocate()), hipSuccess);
  hipThreadExchangeStreamCaptureMode(&mode);
  EXPECT_EQ(run("store_at"), "");

  void* memory = nullptr;
  EXPECT_EQ(hipMalloc(&memory, 1), hipErrorStreamCaptureUnsupported);
  hipGraph_t graph = nullptr;
  EXPECT_EQ(hipStreamEndCapture(stream, &graph), hipErrorStreamCaptureInvalidated);
}

}  // namespace
}  // namespace lkv::executor
