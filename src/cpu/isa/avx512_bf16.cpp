// AVX512-BF16: the float kernel's register blocks, on pairs.
#include "cpu/isa/bf16_kernel.hpp"
#include "cpu/kernels/index_loop.hpp"

namespace lkv::cpu {
namespace {

struct Avx512Bf16 : Bf16Base<Avx512Bf16> {};
using Floats = Avx512Bf16::Floats;

struct PairProduct {
  using Sum = Floats;
  using Operand = __m512i;

  LKV_SHARED static Operand broadcast(const Pair* pair) { return _mm512_set1_epi32(load<int32_t>(pair)); }
  LKV_SHARED static Sum multiply_add(Operand a, Operand b, Sum sum) {
    return _mm512_dpbf16_ps(sum, bits_as<__m512bh>(b), bits_as<__m512bh>(a));
  }
};

// The tile is [block][token][kBlockPairs].
class PairKernel : public Bf16Kernel<Avx512Bf16> {
 public:
  static constexpr int kTile = 96;
  static constexpr int kStrip = 12;

  PairKernel(const CacheView& cache, int rows, Arena& arena)
      : Bf16Kernel(cache, rows, arena),
        tile_(arena.take<Pair>(blocks_ * kBlockStride)),
        weights_(arena.take<Pair>(kTile / 2 * kGroup)) {}

  void begin() const { list_spans(); }

  void load(const CacheRow* rows, int first, int count, Prefetcher& ahead) const {
    if (first == 0) ahead.spread_over(kTile / kStrip * blocks_);
    for (const Span* span = spans_; span != spans_ + span_count_; ++span) {
      span->with_reader([&]<int Blocks>(const auto& read, __m512i(&values)[Blocks]) {
        Pair* target = tile_at(span->row_block, first);
        for (int i = 0; i < kStrip; ++i, target += kBlockPairs) {
          if (i < count) read(rows[i]);
          for (int j = 0; j < Blocks; ++j) store(target + j * kBlockStride, i < count ? values[j] : __m512i{});
        }
      });
    }
  }

  void score(int first, int group, int /*rows*/, float* scores, Prefetcher& ahead) const {
    score_groups<1>(first, group, scores, ahead);
  }

  // Groups that are scored together share each broadcast of the keys, and one alone waits for those loads.
  template <int Groups>
  void score_groups(int first, int group, float* scores, Prefetcher& ahead) const {
    RegisterBlock<PairProduct, kStrip, Groups> sums;
    for (int64_t block = 0; block < blocks_; ++block) {
      const Pair* keys = tile_at(block, first);
      ahead.step();
#pragma GCC unroll 4
      for (int64_t i = 0; i < kBlockPairs; ++i) {
        __m512i queries[Groups];
        LKV_UNROLLED for (int g = 0; g < Groups; ++g) {
          queries[g] = cpu::load<__m512i>(queries_of(group + g, block) + i * kGroup);
        }
        sums.add_outer_product(keys + i, kBlockPairs, queries);
      }
    }
    sums.each([&](Floats sum, int64_t token, int64_t g) { store(scores + (g * kStrip + token) * kGroup, sum); });
  }

  void accumulate(const float* weights, int count, int rows, const Sums& sums, Prefetcher& /*ahead*/) const {
    for (int token = 0; token < count; token += 2)
      store(weights_ + token / 2 * kGroup, paired_weights(weights, token, count));
    const int passes = ceil_div(rows, int{kValueRows});
    for (int64_t block = 0; block < latent_blocks_; ++block) {
      for (int pass = 0, row = 0; pass < passes; ++pass) {
        const int taken = (rows + pass) / passes;
        with_constant<kValueRows>(taken, [&]<int Rows>() {
          accumulate_block<Rows>(weights_ + row, tile_at(block, 0), count, sums.row(row) + block * kBlock, sums.stride);
        });
        row += taken;
      }
    }
  }

  void end(const Sums& sums, int rows) const { order_columns(sums, rows); }

 private:
  static constexpr int kValueRows = 8;
  // The padding spreads a strip's blocks over the cache's sets.
  static constexpr int64_t kBlockStride = int64_t{kTile + kStrip + 1} * kBlockPairs;

  [[nodiscard]] Pair* tile_at(int64_t block, int token) const {
    return tile_ + block * kBlockStride + token * kBlockPairs;
  }

  template <int Rows>
  [[gnu::noinline]] static void accumulate_block(const Pair* weights, const Pair* values, int count, float* sums,
                                                 int64_t stride) {
    RegisterBlock<PairProduct, Rows, 2> block;
    block.prefetch(sums, stride);
    for (int64_t token = 0; token < count; token += 2) {
      const auto first = cpu::load<__m512i>(values + token * kBlockPairs);
      const auto second = cpu::load<__m512i>(values + (token + 1) * kBlockPairs);
      const __m512i pairs[] = {_mm512_unpacklo_epi16(first, second), _mm512_unpackhi_epi16(first, second)};
      block.add_outer_product(weights + token / 2 * kGroup, 1, pairs);
    }
    block.add_to(sums, stride);
  }

  Pair* tile_;
  Pair* weights_;  // [pair of tokens][kGroup]
};

}  // namespace

constinit const DecodeKernel kAvx512Bf16Kernel = TileLoop<Avx512Bf16, PairKernel>::entry("cpu_avx512_bf16");
constinit const IndexKernel kAvx512Bf16Indexer = IndexLoop<Avx512Bf16, PairKernel>::entry();

}  // namespace lkv::cpu
