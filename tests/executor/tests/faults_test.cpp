// The executor reports each kind of fault, and passes the same kernel without it.
#include <sys/mman.h>

#include <algorithm>

#include "device.hpp"

namespace lkv::executor {
namespace {

class Faults : public Device {
 protected:
  Faults() : Device("tests/faults") {}

  // Every other launch takes the waves in the other order, so each twin runs twice.
  void expect_twins(const std::string& name, const std::string& instruction, const std::string& fault) {
    for (int order = 0; order < 2; ++order) {
      std::fill_n(out, 128, 0);
      EXPECT_EQ(run("right_" + name, 128), "");
      EXPECT_TRUE(std::equal(in, in + 128, out));
    }
    for (int order = 0; order < 2; ++order) {
      const std::string error = run("wrong_" + name, 128);
      EXPECT_TRUE(says(error, "wrong_" + name + " on " + GetParam() + ", block 0, wave "));
      EXPECT_TRUE(says(error, '`' + instruction));
      EXPECT_TRUE(says(error, fault));
    }
  }
};
LKV_ON_BOTH_TARGETS(Faults);

TEST_P(Faults, ALoadNeedsAWait) {
  expect_twins("load_wait", "v_mov_b32", "a missing s_waitcnt vmcnt: v");
  expect_twins("counted_wait", "v_mov_b32", "a missing s_waitcnt vmcnt: v");
  expect_twins("overwrite_wait", "v_mov_b32", "a missing s_waitcnt vmcnt: v");
  expect_twins("lds_wait", "v_mov_b32", "a missing s_waitcnt lgkmcnt: v");
  expect_twins("scalar_wait", "v_mov_b32", "a missing s_waitcnt lgkmcnt(0): s");
}

TEST_P(Faults, ALoadToLdsNeedsAWaitOnEachSide) {
  expect_twins("copy_wait", "ds_read_b32", "a missing s_waitcnt vmcnt: lane 0 touches");
  expect_twins("wait_before_copy", "global_load_lds_dword", "a missing s_waitcnt lgkmcnt: lane 0 touches");
}

TEST_P(Faults, WavesThatShareLdsNeedABarrier) {
  expect_twins("barrier_before_read", "ds_", "a missing barrier");
  expect_twins("barrier_before_write", "ds_", "a missing barrier");
  expect_twins("barrier_between_writes", "ds_write_b32", "a missing barrier");
  expect_twins("barrier_after_atomics", "ds_", "a missing barrier");
  expect_twins("separate_bytes", "ds_write_b8", "a missing barrier");
}

TEST_P(Faults, ABarrierIsNoWait) {
  expect_twins("wait_before_barrier", "ds_read_b32", "a missing s_waitcnt lgkmcnt before a barrier");
  expect_twins("copy_wait_before_barrier", "ds_read_b32", "a missing s_waitcnt vmcnt before a barrier");
}

TEST_P(Faults, WhatIsNotKnownIsRefused) {
  expect_twins("instruction", "s_sleep", "an unknown instruction");
  expect_twins("modifier", "v_mul_f32", "an unknown modifier or operand, mul:2");
  expect_twins("active_lanes", "v_mfma", "inactive lanes");
}

TEST_P(Faults, ATargetRunsOnlyItsOwnInstructions) {
  const std::string error = run("only_gfx950");
  EXPECT_TRUE(is_gfx950() ? testing::AssertionResult(error.empty()) : says(error, "gfx942 has no such instruction"));
}

TEST_P(Faults, AnAllocationIsValidToTheByte) {
  constexpr int64_t kLast = 4 * (kWords - 64);
  for (const char* kernel : {"gather_at", "store_at"}) {
    EXPECT_EQ(run(kernel, 64, 0), "");
    EXPECT_EQ(run(kernel, 64, kLast), "");
    EXPECT_TRUE(says(run(kernel, 64, kLast + 4), "a stray address: lane 63"));
    EXPECT_TRUE(says(run(kernel, 64, -4), "a stray address: lane 0"));
    EXPECT_TRUE(says(run(kernel, 64, 2), "a misaligned address"));
  }
  EXPECT_EQ(run("load_at", 64, 4 * kWords - 4), "");
  EXPECT_TRUE(says(run("load_at", 64, 4 * kWords), "`s_load_dword"));
  EXPECT_TRUE(says(run("load_at", 64, 2), "a misaligned address"));
}

TEST_P(Faults, FreedMemoryIsStray) {
  uint32_t* other = allocate();
  EXPECT_EQ(run("gather_at", 64, 4 * (other - in)), "");
  const int64_t offset = 4 * (other - in);
  EXPECT_EQ(hipFree(other), hipSuccess);
  EXPECT_TRUE(says(run("gather_at", 64, offset), "a stray address"));
}

TEST_P(Faults, HostMemoryMustBeMappedAndRegisteredIfAnyIs) {
  void* page = mmap(nullptr, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const auto from = [&](const void* base) {
    return reinterpret_cast<intptr_t>(page) - reinterpret_cast<intptr_t>(base);
  };
  EXPECT_EQ(run("gather_at", 64, from(in) + 4), "");
  EXPECT_TRUE(says(run("store_at", 64, from(out)), "is not mapped for this access"));
  EXPECT_TRUE(says(run("gather_at", 64, -reinterpret_cast<intptr_t>(in)), "a stray address"));

  EXPECT_EQ(hipHostRegister(page, 256, 0), hipSuccess);
  EXPECT_EQ(run("gather_at", 64, from(in)), "");
  EXPECT_TRUE(says(run("gather_at", 64, from(in) + 4), "a stray address: lane 63"));
  EXPECT_EQ(hipHostUnregister(page), hipSuccess);
  munmap(page, 4096);
}

TEST_P(Faults, ArgumentsAreAnAllocationThatCanOnlyBeRead) {
  EXPECT_EQ(run("argument_at", 64, 16), "");
  EXPECT_EQ(out[0], 16U);
  EXPECT_TRUE(says(run("argument_at", 64, 64), "a stray address"));
  EXPECT_TRUE(says(run("overwrite_argument"), "is not mapped for this access"));
}

TEST_P(Faults, LdsIsValidToTheByte) {
  EXPECT_EQ(run("read_lds_at", 64, 504), "");
  EXPECT_TRUE(says(run("read_lds_at", 64, 512), "a stray address"));
  EXPECT_TRUE(says(run("read_lds_at", 64, -8), "a stray address"));
  EXPECT_TRUE(says(run("read_lds_at", 64, 4), "a misaligned address"));
}

TEST_P(Faults, AStoreIsOnlyForItsOwnBlocksVectorLoads) {
  EXPECT_EQ(run("load_after_store", 64, 0, 2), "");
  EXPECT_EQ(std::count(out, out + 4, 7), 4);
  EXPECT_TRUE(says(run("load_after_store", 64, 1, 2), "a load that may be stale"));
  EXPECT_TRUE(says(run("load_after_store", 64, 2, 2), "`s_load_dword"));
}

TEST_P(Faults, WhatNothingWroteIsNan) {
  EXPECT_EQ(std::count(out, out + kWords, 0xffffffff), kWords);
  EXPECT_EQ(run("unwritten", 64, 0, 2), "");
  EXPECT_EQ(std::count(out, out + 128, 0), 128);
}

}  // namespace
}  // namespace lkv::executor
