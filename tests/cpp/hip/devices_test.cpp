// AMD devices through the C++ header: what is said of them, which are refused, and their first use.
#include "new_process.hpp"
#include "stand_in.hpp"

namespace lkv::test {
namespace {

using testing::IsSubstring;

TEST(HipDevices, AreDescribed) {
  const std::string json = latentkv::describe_system();
  EXPECT_PRED_FORMAT2(IsSubstring, R"("hip": {"runtime": "7.1", "architectures": "gfx950 gfx942", "devices": [{)",
                      json);
  EXPECT_PRED_FORMAT2(IsSubstring, R"("cu_count": 4, "memory_bytes": 1073741824, "l2_bytes": 1048576}], "error": null)",
                      json);
}

TEST(HipDevices, DecodeInTheCallersWorkspace) {
  const MeanCall call;
  latentkv::Workspace workspace(latentkv::workspace_size(call.cache(), call.args()), call.device);
  latentkv::decode(call.cache(), call.args(), workspace);
  latentkv::synchronize(call.device);
  EXPECT_TRUE(call.is_right());
}

TEST(HipDevices, AWorkspaceWaitsForTheStreamThatMayStillUseItsMemory) {
  const MeanCall call;
  const OwnStream stream;
  executor::set_busy(stream.handle(), true);
  call.run(stream.handle());
  const latentkv::Workspace workspace(256, call.device, stream.handle());
  EXPECT_TRUE(call.is_right());
}

TEST(HipDevices, ValidationReadsTheDevicesMemory) {
  MeanCall call;
  call.page = 1;
  lkv_decode_args args = call.args();
  args.flags = LKV_VALIDATE;
  EXPECT_PRED_FORMAT2(IsSubstring, "block_table[0, 0] is 1", failure_of([&] { latentkv::decode(call.cache(), args); }));
  EXPECT_TRUE(call.is_unwritten());
}

TEST(HipDevices, ACallLeavesTheCurrentOneAsItWas) {
  in_new_process({{"LATENTKV_EXECUTOR_DEVICES", "2"}}, [] {
    const MeanCall call(latentkv::hip(1));
    call.run();
    int current = -1;
    hipGetDevice(&current);
    EXPECT_TRUE(call.is_right());
    EXPECT_EQ(current, 0);
    EXPECT_EQ(failure_of([] { MeanCall(latentkv::hip(2)).run(); }),
              "the device is hip:2, but this process sees only 2 HIP device(s)");
  });
}

TEST(HipDevices, AnotherTargetIsListedAndRefused) {
  in_new_process({{"LATENTKV_EMULATE", "gfx90a"}}, [] {
    EXPECT_PRED_FORMAT2(IsSubstring, R"("target": "gfx90x")", latentkv::describe_system());
    EXPECT_PRED_FORMAT2(IsSubstring, "is a gfx90x; latentkv has kernels for gfx950",
                        failure_of([] { MeanCall().run(); }));
  });
}

TEST(HipFirstUse, MayComeDuringACapture) {
  in_new_process({}, [] {
    MeanCall call;
    const OwnStream stream;
    const Executable graph = stream.capture([&] { call.run(stream.handle()); });
    EXPECT_TRUE(call.is_unwritten());
    for (const int32_t length : {MeanCall::kTokens, 130, 3}) {
      call.length = length;
      stream.replay(graph);
      EXPECT_TRUE(call.is_right()) << length;
    }
  });
}

TEST(HipFirstUse, DoesNotWaitForTheCallersStream) {
  in_new_process({}, [] {
    const OwnStream stream;
    const int32_t mark = 1;
    int32_t copy = 0;
    executor::set_busy(stream.handle(), true);
    hipMemcpyAsync(&copy, &mark, sizeof mark, hipMemcpyDeviceToHost, stream.handle());
    // With a workspace of its own, so that the library has none to free: in the stand-in that would run the held work.
    const MeanCall call;
    lkv_decode_args args = call.args(stream.handle());
    const latentkv::Buffer workspace(latentkv::workspace_size(call.cache(), args), call.device);
    args.workspace = workspace.data();
    args.workspace_bytes = workspace.bytes();
    latentkv::decode(call.cache(), args);
    EXPECT_EQ(copy, 0);
    EXPECT_TRUE(call.is_unwritten());
    executor::set_busy(stream.handle(), false);
    EXPECT_TRUE(call.is_right());
  });
}

struct Instruction {
  const char* target;
  const char* name;
};

class HipWrongInstruction : public testing::TestWithParam<Instruction> {};
INSTANTIATE_TEST_SUITE_P(, HipWrongInstruction,
                         testing::Values(Instruction{"gfx950", "v_mfma"}, Instruction{"gfx942", "v_mfma"},
                                         Instruction{"gfx950", "ds_bpermute_b32"},
                                         Instruction{"gfx950", "ds_read_b64_tr_b16"},
                                         Instruction{"gfx950", "v_cvt_scalef32_pk_bf16_fp4"},
                                         Instruction{"gfx950", "v_cvt_scalef32_pk_bf16_fp8"},
                                         Instruction{"gfx942", "v_cvt_pk_f32_fp8"}));

TEST_P(HipWrongInstruction, IsNamedByEveryCallAndNothingIsWritten) {
  in_new_process({{"LATENTKV_EMULATE", GetParam().target}, {"LATENTKV_EXECUTOR_WRONG", GetParam().name}}, [] {
    const MeanCall call;
    const OwnStream stream;
    const auto expect_refusal = [](const auto& action) {
      EXPECT_PRED_FORMAT2(IsSubstring, GetParam().name, failure_of(action));
    };
    stream.capture([&] { expect_refusal([&] { call.run(stream.handle()); }); });
    expect_refusal([&] { call.run(); });
    EXPECT_TRUE(call.is_unwritten());

    float scale = 0;
    const lkv_tensor kv = latentkv::tensor(call.rows.data(), LKV_BFLOAT16, {4, 576}, call.device);
    expect_refusal([&] { latentkv::fp8_scale(kv, latentkv::tensor(&scale, LKV_FLOAT32, {}, call.device)); });
    EXPECT_EQ(scale, 0);
  });
}

}  // namespace
}  // namespace lkv::test
