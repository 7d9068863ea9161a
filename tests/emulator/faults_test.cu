// The emulator shows the mistakes that it exists to show.
#include <gtest/gtest.h>

#include <set>

#include "core/error.hpp"
#include "cuda/launch.hpp"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/control.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/global.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/tensor_map.hpp"

namespace lkv::cuda {
namespace {

using namespace ptx;

constexpr uint32_t kShared = 1024;
constexpr uint32_t kPoisoned = ~0U;
alignas(16) constexpr uint32_t kSource[4] = {7, 7, 7, 7};

template <class Body>
__global__ void run_body(Body body) {
  pdl_wait();
  body(shared_address(dynamic_shared()));
}

// The message of the launch's failure, if any.
template <class Body>
std::string run(uint32_t blocks, uint32_t threads, Body body) {
  try {
    launch<run_body<Body>>({dim3(blocks), dim3(threads), kShared}, device_info(0), nullptr, body);
  } catch (const Failure& failure) {
    return failure.what();
  }
  return {};
}

void expect_in(const std::string& message, const std::string& part) {
  EXPECT_NE(message.find(part), std::string::npos) << message;
}

TEST(Faults, BadSharedAddresses) {
  const std::string outside = run(1, 1, [](uint32_t tile) { store_shared(tile + kShared, 1); });
  expect_in(outside, text("outside the 1024 of shared memory (faults_test.cu:", __LINE__ - 1));
  expect_in(run(1, 1, [](uint32_t tile) { load_shared<uint4>(tile + 8); }), "not a multiple of 16");
}

TEST(Faults, ACopyLandsOnlyWhenWaitedFor) {
  EXPECT_EQ(run(1, 1,
                [](uint32_t tile) {
                  store_shared(tile, 1);
                  mbarrier_init(tile + 32, 1);
                  mbarrier_arrive_expect(tile + 32, 16);
                  tma_bulk_copy(tile, kSource, 16, tile + 32, 0);
                  copy_async_or_zero(tile + 16, kSource, 1);
                  copy_async_commit();
                  copy_async_wait<1>();
                  EXPECT_EQ(load_shared<uint32_t>(tile), kPoisoned);
                  EXPECT_EQ(load_shared<uint32_t>(tile + 16), kPoisoned);
                  mbarrier_wait(tile + 32, 0);
                  copy_async_wait<0>();
                  EXPECT_EQ(load_shared<uint32_t>(tile), 7);
                  EXPECT_EQ(load_shared<uint32_t>(tile + 16), 7);
                }),
            "");
}

TEST(Faults, ATmaStoreReadsItsSourceOnlyWhenWaitedFor) {
  alignas(16) static uint32_t target[4];
  EXPECT_EQ(run(1, 1,
                [](uint32_t tile) {
                  store_shared(tile, 1);
                  tma_bulk_store(target, tile, 16, 0);
                  store_shared(tile, 2);
                  EXPECT_EQ(target[0], kPoisoned);
                  finish_tma_stores();
                  EXPECT_EQ(target[0], 2);
                }),
            "");
}

TEST(Faults, AWgmmaRunsOnlyWhenWaitedFor) {
  EXPECT_EQ(run(1, 128,
                [](uint32_t tile) {
                  float sums[4] = {};
                  wgmma<Element::kF16>(sums, kSource, descriptor(tile, 128, 256), false);
                  wgmma_commit();
                  wgmma_wait<1>();
                  EXPECT_EQ(sums[0], 0);
                  wgmma_wait<0>();
                  EXPECT_TRUE(std::isnan(sums[0]));  // nothing wrote B
                }),
            "");
}

TEST(Faults, ADeadlockNamesEachWait) {
  const std::string report = run(1, 64, [](uint32_t tile) {
    if (threadIdx.x == 0) {
      mbarrier_init(tile, 1);
      mbarrier_arrive_expect(tile, 48);
    }
    __syncthreads();
    if (threadIdx.x < 32) mbarrier_wait(tile, 0);
    barrier_sync(1, 64);
  });
  expect_in(report, "warp 0 (32 lanes) waits for an mbarrier");
  expect_in(report, "lacking 0 arrivals and 48 bytes");
  expect_in(report, "warp 1 (32 lanes) waits for a named barrier");
}

TEST(Faults, EveryPhaseOfAnMbarrierIsWaitedFor) {
  const auto two_phases = [](bool waits, bool by_copy) {
    return run(1, 1, [=](uint32_t tile) {
      mbarrier_init(tile, 1);
      mbarrier_arrive(tile);
      if (waits) mbarrier_wait(tile, 0);
      by_copy ? copy_async_arrive(tile) : mbarrier_arrive(tile);
      mbarrier_wait(tile, 1);
    });
  };
  for (const bool by_copy : {false, true}) {
    EXPECT_EQ(two_phases(true, by_copy), "");
    expect_in(two_phases(false, by_copy), "nothing waited for its phase 0");
  }
}

TEST(Faults, BlocksAreNotAllResident) {
  static uint32_t arrived = 0;
  expect_in(run(100, 1,
                [](uint32_t /*tile*/) {
                  add_release(&arrived, 1);
                  while (load_acquire(&arrived) < 100) {
                  }
                }),
            "waits for a value in global memory");
}

TEST(Faults, AMissingBarrierShows) {
  static std::set<uint32_t> seen;
  run(20, 64, [](uint32_t tile) {
    if (threadIdx.x == 0) store_shared(tile, 1);
    if (threadIdx.x == 32) seen.insert(load_shared<uint32_t>(tile));
  });
  EXPECT_EQ(seen, (std::set<uint32_t>{1, kPoisoned}));
}

__global__ void read_too_early() { load_acquire(kSource); }

TEST(Faults, AReadBeforeThePreviousKernelEnds) {
  EXPECT_THROW(launch<read_too_early>({dim3(1), dim3(1)}, device_info(0), nullptr), Failure);
}

TEST(Faults, BadTensorMaps) {
  EXPECT_NO_THROW(tensor_map(kSource, 1, {{64, 0, 64}, {4, 64, 4}}, Swizzle::k64));
  EXPECT_THROW(tensor_map(kSource, 1, {{64, 0, 64}, {4, 64, 4}}, Swizzle::k32), Failure);
  EXPECT_THROW(tensor_map(kSource, 1, {{64, 0, 64}, {4, 72, 4}}), Failure);
  EXPECT_THROW(tensor_map(kSource, 1, {{64, 0, 64}, {0, 64, 4}}), Failure);
  EXPECT_THROW(tensor_map(kSource, 1, {{64, 0, 64}, {4, 64, 257}}), Failure);
}

}  // namespace
}  // namespace lkv::cuda
