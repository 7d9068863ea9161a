// The emulator and a Hopper GPU run these same kernels, and both must give the digests that an H200 gave.
#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "core/error.hpp"
#include "core/format/codec.hpp"
#include "cuda/launch.hpp"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/control.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/global.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/relu.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/ptx/thread_copy.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/tensor_map.hpp"
#include "cuda/warp.cuh"

namespace lkv::cuda {
namespace {

using namespace ptx;

constexpr int kThreads = 128;
constexpr int kWords = 16384;  // of the input, and of the output
constexpr int kBytes = 4 * kWords;

// Brings the input into shared memory. An mbarrier lies after it, in phase 1.
__device__ uint32_t stage(const uint32_t* in) {
  const uint32_t tile = shared_address(dynamic_shared());
  pdl_wait();
  if (threadIdx.x == 0) {
    mbarrier_init(tile + kBytes, 1);
    async_proxy_fence();
    mbarrier_arrive_expect(tile + kBytes, kBytes);
    tma_bulk_copy(tile, in, kBytes, tile + kBytes, evict_first_policy());
  }
  __syncthreads();
  mbarrier_wait(tile + kBytes, 0);
  __syncthreads();
  return tile;
}

__device__ void unstage(uint32_t* out, uint32_t tile) {
  __syncthreads();
  for (uint32_t i = threadIdx.x; i < kWords; i += kThreads) out[i] = load_shared<uint32_t>(tile + 4 * i);
}

// Adding 0 turns -0 into 0: the sign of an exact zero is not emulated.
template <int Count>
__device__ void write_sums(uint32_t* out, const float (&sums)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) out[threadIdx.x * Count + i] = bits_as<uint32_t>(sums[i] + 0);
}

template <Element Type, Major MajorA, Major MajorB>
__global__ void shared_product(const uint32_t* in, uint32_t* out, Swizzle swizzle) {
  const uint32_t tile = stage(in);
  const Descriptor a = descriptor(tile, 1024, 3072, swizzle);
  const Descriptor b = descriptor(tile + 4096, 2048, 1024, swizzle);
  const auto step = [&](Major major) { return major == Major::kK && row_bytes(swizzle) > 32 ? 32 : 8192; };
  float sums[64] = {};
  pin(sums);
  wgmma_fence();
  wgmma_shared<Type, MajorA, MajorB>(sums, a, b, false);
  wgmma_shared<Type, MajorA, MajorB>(sums, a + step(MajorA), b + step(MajorB), true);
  wgmma_commit();
  wgmma_wait<0>();
  pin(sums);
  write_sums(out, sums);
}

template <Element Type, int N>
__global__ void register_product(const uint32_t* in, uint32_t* out) {
  const uint32_t tile = stage(in);
  uint32_t a[4];
  ldmatrix(a, tile + 32768 + 16 * threadIdx.x);
  float sums[N / 2] = {};
  pin(a);
  pin(sums);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < 3; ++step) wgmma<Type>(sums, a, descriptor(tile + 8192 * step, 128, 256), step > 0);
  wgmma_commit();
  wgmma_wait<0>();
  pin(sums);
  write_sums(out, sums);
}

template <Element TypeA>
__global__ void fp8_product(const uint32_t* in, uint32_t* out) {
  const uint32_t tile = stage(in);
  uint32_t a[4];
  ldmatrix(a, tile + 32768 + 16 * threadIdx.x);
  float sums[32] = {};
  pin(a);
  pin(sums);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < 2; ++step) {
    wgmma_fp8<TypeA>(sums, a, descriptor(tile, 0, 1024, Swizzle::k128) + 32 * step, step > 0);
  }
  wgmma_commit();
  wgmma_wait<0>();
  pin(sums);
  write_sums(out, sums);
}

template <Element Type>
__global__ void warp_product(const uint32_t* in, uint32_t* out) {
  const uint32_t tile = stage(in);
  uint32_t a[4];
  uint32_t b[2];
  ldmatrix(a, tile + 48 * threadIdx.x);
  ldmatrix_transposed(b, tile + 8192 + 32 * threadIdx.x);
  float sums[4] = {1, 2, 3, 4};
  mma<Type>(sums, a, b);
  write_sums(out, sums);
}

// The same product as warp_product, so it has the same digest.
__global__ void tf32_product(const uint32_t* in, uint32_t* out) {
  const uint32_t tile = stage(in);
  uint32_t a[4];
  uint32_t b[2];
  ldmatrix(a, tile + 48 * threadIdx.x);
  ldmatrix_transposed(b, tile + 8192 + 32 * threadIdx.x);
  float sums[4] = {1, 2, 3, 4};
  mma_tf32(sums, floats_from_f16x2(a[0]), floats_from_f16x2(a[1]), floats_from_f16x2(b[0]));
  mma_tf32(sums, floats_from_f16x2(a[2]), floats_from_f16x2(a[3]), floats_from_f16x2(b[1]));
  write_sums(out, sums);
}

__global__ void move_matrices(const uint32_t* in, uint32_t* out) {
  const uint32_t tile = stage(in);
  uint32_t four[4];
  uint32_t one[1];
  ldmatrix_transposed(four, tile + 48 * threadIdx.x);
  ldmatrix(one, tile + 16 * threadIdx.x);
  const uint32_t two[2] = {four[1], one[0]};
  stmatrix(tile + 8192 + 32 * threadIdx.x, four);
  stmatrix_transposed(tile + 16384 + 16 * threadIdx.x, two);
  unstage(out, tile);
}

__global__ void compute(const uint32_t* in, uint32_t* out) {
  pdl_wait();
  for (uint32_t i = 16 * threadIdx.x; i < kWords; i += 16 * kThreads) {
    const uint32_t a = in[i], b = in[i + 1], c = in[i + 2];
    const float2 halves = floats_from_f16x2(select_bits(c, a ^ ~c, a ^ c));  // that is, of a
    const uint32_t results[10] = {prmt(a, b, c),
                                  mul_f16x2(a, b),
                                  fma_bf16x2(a, b, c),
                                  mul_bf16x2(a, b),
                                  e4m3x2_from_floats(halves.x, bits_as<float>(b)),
                                  f16x2_from_e4m3x2(a),
                                  f16x4_from_e4m3x4(a).y,
                                  f16x2_from_floats(halves.y / 3, bits_as<float>(b)),
                                  bf16x2_from_floats(halves.x, bits_as<float>(b)),
                                  __vmaxu2(a, b)};
#pragma unroll
    for (int k = 0; k < 10; ++k) out[i + k] = results[k];
  }
}

__global__ void rectify(const uint32_t* in, uint32_t* out) {
  pdl_wait();
  for (uint32_t i = threadIdx.x; i < kWords; i += kThreads) out[i] = bits_as<uint32_t>(relu(bits_as<float>(in[i])));
}

// The box reaches past the tensor on every axis, and its place is not aligned to the swizzle's period.
__global__ void copy_box(const uint32_t* in, uint32_t* out, const __grid_constant__ CUtensorMap map, uint32_t bytes) {
  const uint32_t tile = stage(in);
  prefetch(in + threadIdx.x);
  if (threadIdx.x < 32 && elect()) {
    tma_tensor_copy(tile + 1024 + 128, &map, {64, -1, 3, 0}, tile + kBytes, evict_normal_policy());
    mbarrier_arrive_expect(tile + kBytes, bytes);
  }
  mbarrier_wait(tile + kBytes, 1);
  unstage(out, tile);
}

__global__ void copy_by_thread(const uint32_t* in, uint32_t* out) {
  const uint32_t tile = stage(in);
  const uint32_t barrier = tile + kBytes + 8;
  if (threadIdx.x == 0) mbarrier_init(barrier, kThreads);
  __syncthreads();
  copy_async_or_zero(tile + 16 * threadIdx.x, in + 12 * threadIdx.x, threadIdx.x % 5);
  copy_async_commit();
  copy_async_wait<0>();
  copy_async_or_zero(tile + 4096 + 16 * threadIdx.x, in + 8 * threadIdx.x, threadIdx.x % 17);
  copy_async_arrive(barrier);
  mbarrier_wait(barrier, 0);
  unstage(out, tile);
}

__global__ void copy_words_and_vectors(const uint32_t* in, uint32_t* out) {
  const uint32_t tile = stage(in);
  copy_async_word(tile + 12 * threadIdx.x, in + 5 * threadIdx.x);
  copy_async_cached(tile + 4096 + 16 * threadIdx.x, in + 8 * threadIdx.x);
  copy_async(pinned(tile + 8192 + 32 * threadIdx.x), in + 12 * threadIdx.x, evict_first_policy());
  copy_async_commit();
  copy_async_wait<0>();
  unstage(out, tile);
}

__global__ void copy_parts(const uint32_t* in, uint32_t* out) {
  const uint32_t tile = stage(in);
  copy_async_word(tile + 4 * threadIdx.x, in + 3 * threadIdx.x, threadIdx.x % 5);
  copy_async_commit();
  copy_async_wait<0>();
  copy_lines_or_zeros<2, 4096>(tile + 4096 + 16 * threadIdx.x, in + 8 * threadIdx.x, threadIdx.x % 3);
  copy_async_track(tile + kBytes);
  __syncthreads();
  if (threadIdx.x == 0) mbarrier_arrive(tile + kBytes);
  mbarrier_wait(tile + kBytes, 1);
  unstage(out, tile);
}

// Each of a cluster's three blocks sends words, one of them transposed, to the next. The last writes what it then has.
__global__ void send_around(const uint32_t* in, uint32_t* out) {
  const uint32_t tile = stage(in);
  if (threadIdx.x == 0) mbarrier_arrive_expect(tile + kBytes, 24 * kThreads);
  cluster_arrive();
  cluster_wait();
  const uint32_t next = in_block(tile, (blockIdx.x + 1) % 3);
  const uint32_t* own = in + 1000 * blockIdx.x + 6 * threadIdx.x;
  send(next + 16 * threadIdx.x, uint4{own[0], own[1], own[2], own[3]}, next + kBytes);
  send(next + 4096 + 8 * threadIdx.x, uint2{own[4], transposed(own[5])}, next + kBytes);
  mbarrier_wait(tile + kBytes, 1);
  if (blockIdx.x == 2) unstage(out, tile);
}

uint16_t any_bits(uint32_t random) { return static_cast<uint16_t>(random); }
uint16_t small_f16(uint32_t random) { return to_fp16(static_cast<float>(random % 31) - 15); }
uint16_t small_bf16(uint32_t random) { return to_bf16(static_cast<float>(random % 31) - 15); }
// Two of 2, 3, 4 and 6 as e4m3, which as e5m2 are 2, 4, 8 and 16, with any signs. The sums of such products are exact.
uint16_t small_fp8(uint32_t random) { return static_cast<uint16_t>(0x4040 | (random & 0x8c8c)); }

class Instructions : public testing::Test {
 protected:
  void SetUp() override {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0 || device_info(0).capability != 90)
      GTEST_SKIP() << "no Hopper GPU";
    check(cudaMalloc(&memory_, size_t{2} * kBytes), "allocate");
  }
  void TearDown() override { cudaFree(memory_); }

  template <auto Kernel, class... Arguments>
  uint64_t digest(uint16_t (*value)(uint32_t), const Arguments&... arguments) {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the digests depend on it
    std::vector<uint32_t> words(kWords);
    for (uint32_t& word : words) {
      word = value(random());
      word |= uint32_t{value(random())} << 16;
    }
    auto* in = static_cast<uint32_t*>(memory_);
    check(cudaMemcpyAsync(in, words.data(), kBytes, cudaMemcpyHostToDevice, nullptr), "copy");
    check(cudaMemsetAsync(in + kWords, 0, kBytes, nullptr), "zero");
    launch<Kernel>({dim3(max(cluster_blocks_, 1U)), dim3(kThreads), kBytes + 16, cluster_blocks_}, device_info(0),
                   nullptr, in, in + kWords, arguments...);
    check(cudaMemcpyAsync(words.data(), in + kWords, kBytes, cudaMemcpyDeviceToHost, nullptr), "copy");
    check(cudaStreamSynchronize(nullptr), "wait");
    uint64_t hash = 0;
    for (const uint32_t word : words) hash = (hash + word) % 999999937 * 1000003;
    return hash % 999999937;
  }

  template <Element Type, Major MajorA, Major MajorB>
  std::vector<uint64_t> under_each_swizzle(uint16_t (*value)(uint32_t)) {
    std::vector<uint64_t> digests;
    for (const Swizzle swizzle : kSwizzles)
      digests.push_back(digest<shared_product<Type, MajorA, MajorB>>(value, swizzle));
    return digests;
  }

  static constexpr Swizzle kSwizzles[] = {Swizzle::kNone, Swizzle::k32, Swizzle::k64, Swizzle::k128};
  void* memory_ = nullptr;
  unsigned cluster_blocks_ = 0;
};

using Digests = std::vector<uint64_t>;
using enum Element;

TEST_F(Instructions, WgmmaReadsEveryLayout) {
  EXPECT_EQ((under_each_swizzle<kF16, Major::kK, Major::kK>(small_f16)),
            (Digests{166297471, 620946106, 588160312, 924186316}));
  EXPECT_EQ((under_each_swizzle<kBf16, Major::kMN, Major::kK>(small_bf16)),
            (Digests{791655873, 543635680, 644779398, 73738518}));
  EXPECT_EQ((under_each_swizzle<kF16, Major::kK, Major::kMN>(small_f16)),
            (Digests{271167983, 498079723, 510081365, 688890347}));
}

TEST_F(Instructions, WgmmaTakesRegisters) {
  EXPECT_EQ((digest<register_product<kF16, 8>>(small_f16)), 628460547);
  EXPECT_EQ((digest<register_product<kBf16, 256>>(small_bf16)), 177053896);
}

TEST_F(Instructions, WgmmaTakesFp8) {
  EXPECT_EQ(digest<fp8_product<kE4m3>>(small_fp8), 45587551);
  EXPECT_EQ(digest<fp8_product<kE5m2>>(small_fp8), 258541817);
}

TEST_F(Instructions, Mma) {
  EXPECT_EQ(digest<warp_product<kF16>>(small_f16), 963944626);
  EXPECT_EQ(digest<warp_product<kBf16>>(small_bf16), 963944626);
  EXPECT_EQ(digest<tf32_product>(small_f16), 963944626);
}

TEST_F(Instructions, MatrixMoves) { EXPECT_EQ(digest<move_matrices>(any_bits), 246294568); }

TEST_F(Instructions, Arithmetic) { EXPECT_EQ(digest<compute>(any_bits), 212805716); }

TEST_F(Instructions, Relu) { EXPECT_EQ(digest<rectify>(any_bits), 892660615); }

TEST_F(Instructions, TensorCopies) {
  Digests digests;
  for (const Swizzle swizzle : kSwizzles) {
    const auto row = static_cast<int32_t>(row_bytes(swizzle));
    const CUtensorMap map =
        tensor_map(memory_, 2, {{60 + row / 2, 0, row / 2}, {9, 272, 12}, {5, 4096, 3}, {1, 32768, 1}}, swizzle);
    digests.push_back(digest<copy_box>(any_bits, map, static_cast<uint32_t>(row * 12 * 3)));
  }
  EXPECT_EQ(digests, (Digests{667583677, 990490569, 660107283, 321808026}));
}

TEST_F(Instructions, ThreadCopies) {
  EXPECT_EQ(digest<copy_by_thread>(any_bits), 363587306);
  EXPECT_EQ(digest<copy_words_and_vectors>(any_bits), 102229821);
  EXPECT_EQ(digest<copy_parts>(any_bits), 843006980);
}

TEST_F(Instructions, Clusters) {
  cluster_blocks_ = 3;
  EXPECT_EQ(digest<send_around>(any_bits), 678517734);
}

}  // namespace
}  // namespace lkv::cuda
