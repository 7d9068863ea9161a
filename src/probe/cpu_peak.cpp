// The multiply-add peak of each instruction set: enough independent sums to fill every pipe, and no memory traffic.
#include <array>
#include <string_view>

#include "probe.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

// NOLINTBEGIN(modernize-avoid-c-arrays, portability-simd-intrinsics): std::array drops a vector type's attributes.
namespace {

// Two pipes with a latency of up to six clocks need twelve sums; with their operands they fit sixteen registers.
constexpr int kSums = 12;
constexpr int kWideSums = 24;

// Read at run time and written back, so that the compiler can neither fold the loops nor drop them.
thread_local volatile float opaque = 0.5F;

// Each loop returns its floating-point operations a round.
using Loop = double (*)(int64_t rounds);

// NEON on Arm, and SSE2 (a multiply, then an add) on x86.
double baseline(int64_t rounds) {
  using Floats = float __attribute__((vector_size(16)));
  const Floats factor = Floats{} + opaque;
  Floats sums[kSums];
  for (Floats& sum : sums) sum = Floats{} + opaque;
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll kSums
    for (Floats& sum : sums) sum = sum * factor + factor;
  }
#pragma GCC unroll kSums
  for (const Floats& sum : sums) opaque = (sum[0] + sum[1] + sum[2] + sum[3]) / 8;
  return 2.0 * 4 * kSums;
}

#ifdef __x86_64__

__attribute__((target("avx2,fma"))) double avx2(int64_t rounds) {
  const __m256 factor = _mm256_set1_ps(opaque);
  __m256 sums[kSums];
#pragma GCC unroll kSums
  for (__m256& sum : sums) sum = _mm256_set1_ps(opaque);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll kSums
    for (__m256& sum : sums) sum = _mm256_fmadd_ps(factor, factor, sum);
  }
#pragma GCC unroll kSums
  for (const __m256& sum : sums) opaque = sum[0];
  return 2.0 * 8 * kSums;
}

__attribute__((target("avx512f"))) double avx512(int64_t rounds) {
  const __m512 factor = _mm512_set1_ps(opaque);
  __m512 sums[kWideSums];
#pragma GCC unroll kWideSums
  for (__m512& sum : sums) sum = _mm512_set1_ps(opaque);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll kWideSums
    for (__m512& sum : sums) sum = _mm512_fmadd_ps(factor, factor, sum);
  }
#pragma GCC unroll kWideSums
  for (const __m512& sum : sums) opaque = sum[0];
  return 2.0 * 16 * kWideSums;
}

__attribute__((target("avx512f,avx512bf16"))) double avx512_bf16(int64_t rounds) {
  const __m512bh factor = _mm512_cvtne2ps_pbh(_mm512_set1_ps(opaque), _mm512_set1_ps(opaque));
  __m512 sums[kWideSums];
#pragma GCC unroll kWideSums
  for (__m512& sum : sums) sum = _mm512_set1_ps(opaque);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll kWideSums
    for (__m512& sum : sums) sum = _mm512_dpbf16_ps(sum, factor, factor);
  }
#pragma GCC unroll kWideSums
  for (const __m512& sum : sums) opaque = sum[0];
  return 2.0 * 32 * kWideSums;
}

// Eight tiles of 16 rows by 64 bytes, in the layout that ldtilecfg reads.
struct alignas(64) TileConfig {
  uint8_t palette = 1;
  std::array<uint8_t, 15> reserved{};
  std::array<uint16_t, 16> row_bytes = {64, 64, 64, 64, 64, 64, 64, 64};
  std::array<uint8_t, 16> rows = {16, 16, 16, 16, 16, 16, 16, 16};
};

__attribute__((target("amx-tile,amx-bf16"))) double amx(int64_t rounds) {
  static constexpr TileConfig kConfig;
  // Operands of zero would draw less power, and so run at a higher clock than real work does.
  alignas(64) static constexpr std::array<uint16_t, 32> kRow = [] {
    std::array<uint16_t, 32> row{};
    for (size_t i = 0; i < row.size(); ++i) row[i] = static_cast<uint16_t>(0x3F00 + (i * 37 % 128) + (i % 2 * 0x8000));
    return row;
  }();
  _tile_loadconfig(&kConfig);
  _tile_loadd(6, kRow.data(), 0);
  _tile_loadd(7, kRow.data(), 0);
  for (int64_t round = 0; round < rounds; ++round) {
    _tile_dpbf16ps(0, 6, 7);
    _tile_dpbf16ps(1, 6, 7);
    _tile_dpbf16ps(2, 6, 7);
    _tile_dpbf16ps(3, 6, 7);
    _tile_dpbf16ps(4, 6, 7);
    _tile_dpbf16ps(5, 6, 7);
  }
  _tile_release();
  return 2.0 * 16 * 16 * 32 * 6;
}

// Linux hands out the tile registers only to a process that asks.
bool tiles_granted() {
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

#endif

Loop find_loop(std::string_view name) {
#ifdef __x86_64__
  if (name == "avx2" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return avx2;
  if (name == "avx512" && __builtin_cpu_supports("avx512f")) return avx512;
  if (name == "avx512_bf16" && __builtin_cpu_supports("avx512bf16")) return avx512_bf16;
  if (name == "amx" && __builtin_cpu_supports("amx-bf16") && tiles_granted()) return amx;
#endif
  return name == "baseline" ? baseline : nullptr;
}

}  // namespace
// NOLINTEND(modernize-avoid-c-arrays, portability-simd-intrinsics)

double lkv_probe_cpu_multiply_add(const char* instruction_set, int64_t rounds, int threads) {
  const Loop loop = find_loop(instruction_set);
  if (loop == nullptr) return 0;
  double operations = 0;
#pragma omp parallel num_threads(threads) reduction(+ : operations)
  {
    opaque = 0.5F;
    operations += loop(rounds) * static_cast<double>(rounds);
  }
  return operations;
}
