// AMX. It multiplies faster than the second-level cache can take a converted tile and give it back. So each product
// converts its operands from the cache's own bytes, one step ahead of their use, into a few kilobytes that stay in the
// first-level cache. Only where more groups of rows will need them are they kept.
#include "cpu/isa/bf16_kernel.hpp"
#include "cpu/kernels/index_loop.hpp"

namespace lkv::cpu {
namespace {

struct Amx : Bf16Base<Amx> {};

constexpr int kTileRows = 16;
constexpr int64_t kTileRowBytes = 64;
constexpr int kTilePairs = kTileRows * kBlockPairs;

// All eight registers are 16 rows of 64 bytes.
struct alignas(kCacheLine) TileShapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};
constexpr TileShapes kTileShapes;

// The compilers' intrinsics need literal register numbers, and GCC's don't say that they touch memory.
template <int Number>
struct TileRegister {
  LKV_SHARED static void zero() { asm volatile("tilezero %%tmm%c0" ::"i"(Number)); }
  LKV_SHARED static void load(const void* rows, int64_t stride = kTileRowBytes) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(rows), "r"(stride), "i"(Number) : "memory");
  }
  LKV_SHARED static void store(void* rows, int64_t stride = kTileRowBytes) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(rows), "r"(stride), "i"(Number) : "memory");
  }
  template <int Left, int Right>
  LKV_SHARED static void add_product(TileRegister<Left> /*left*/, TileRegister<Right> /*right*/) {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Number), "i"(Left), "i"(Right));
  }
};

// Four sums share one operand. Tile registers are not renamed, so two take turns at each operand.
template <class Step>
LKV_SHARED void each_sum(const Step& step) {
  step(0, TileRegister<0>{}, TileRegister<4>{});
  step(1, TileRegister<1>{}, TileRegister<5>{});
  step(2, TileRegister<2>{}, TileRegister<4>{});
  step(3, TileRegister<3>{}, TileRegister<5>{});
}

class AmxKernel : public Bf16Kernel<Amx> {
 public:
  static constexpr int kTile = 128;
  static constexpr int kStrip = 4 * kTileRows;

  AmxKernel(const CacheView& cache, int rows, Arena& arena)
      : Bf16Kernel(cache, rows, arena),
        groups_(rows / kGroup),
        rows_(arena.take<CacheRow>(kTile)),
        zeros_(arena.take<uint8_t>(blocks_ * kTileRowBytes)),
        weights_(arena.take<Pair>(kChunks * kTilePairs)),
        keys_(arena.take<Pair>((groups_ == 1 ? 2 : span_count_) * kStagedKeys)),
        values_(groups_ == 1 ? keys_ : arena.take<Pair>(latent_spans_ * kChunks * kStagedValues)) {}

  // Other libraries on this thread configure the registers too, so nothing is kept between tasks.
  void begin() const {
    list_spans();
    __builtin_memset(zeros_, 0, blocks_ * kTileRowBytes);
    asm volatile("ldtilecfg %0" ::"m"(kTileShapes));
  }

  void end(const Sums& sums, int rows) const {
    asm volatile("tilerelease");
    order_columns(sums, rows);
  }

  void load(const CacheRow* rows, int first, int count, Prefetcher& ahead) {
    if (first == 0) ahead.spread_over(int64_t{groups_} * kTile / kTileRows * (blocks_ + latent_blocks_));
    for (int i = 0; i < kStrip; ++i) rows_[first + i] = i < count ? rows[i] : CacheRow{zeros_, zeros_, zeros_};
    values_are_staged_ = false;
  }

  void score(int first, int group, int /*rows*/, float* scores, Prefetcher& ahead) const {
    const TileRegister<6> queries;
    const TileRegister<7> next_queries;
    const auto stage = [&](int64_t index, int i) {
      if (group > 0 || index == span_count_) return;
      stage_keys(spans_[index], rows_ + first + i * kTileRows, keys_at(index, i));
    };
    each_sum([&](int i, auto sums, auto /*keys*/) {
      sums.zero();
      stage(0, i);
    });
    for (int64_t index = 0; index < span_count_; ++index) {
      const Span& span = spans_[index];
      const auto add_block = [&](int block, auto right) __attribute__((always_inline)) {
        right.load(queries_of(group, span.row_block + block));
        each_sum([&](int i, auto sums, auto keys) __attribute__((always_inline)) {
          keys.load(keys_at(index, i) + block * kTilePairs);
          sums.add_product(keys, right);
          ahead.step();
          if (block == 0) stage(index + 1, i);
        });
      };
      add_block(0, queries);
      if (span.blocks == 2) add_block(1, next_queries);
    }
    each_sum([&](int i, auto sums, auto /*keys*/) { sums.store(scores + i * kTileRows * kGroup); });
  }

  void accumulate(const float* weights, int count, int /*rows*/, const Sums& sums, Prefetcher& ahead) {
    const int chunks = ceil_div(count, int{kChunk});
    const auto stage = [&](int64_t index, int chunk) {
      if (values_are_staged_ || index == latent_spans_) return;
      stage_values(spans_[index], rows_ + chunk * kChunk, values_at(index, chunk, chunks));
    };
    stage(0, 0);
    for (int i = 0; i < chunks; ++i) {
      pair_weights(weights + i * kChunk * kGroup, count - i * kChunk, weights_ + i * kTilePairs);
    }
    for (int64_t index = 0; index < latent_spans_; ++index) {
      const int used = 2 * spans_[index].blocks;
      float* columns = sums.values + spans_[index].row_block * kBlock;
      const auto stride = static_cast<int64_t>(sums.stride * sizeof(float));
      const auto add_chunk = [&](int chunk, auto left) __attribute__((always_inline)) {
        const bool last = chunk + 1 == chunks;
        stage(last ? index + 1 : index, last ? 0 : chunk + 1);
        left.load(weights_ + chunk * kTilePairs);
        each_sum([&](int i, auto total, auto values) __attribute__((always_inline)) {
          if (i >= used) return;
          values.load(values_at(index, chunk, chunks) + i * kTilePairs);
          total.add_product(left, values);
          ahead.step();
        });
      };
      each_sum([&](int i, auto total, auto /*values*/) {
        if (i < used) total.load(columns + i * kGroup, stride);
      });
      for (int chunk = 0; chunk < chunks; chunk += 2) {
        add_chunk(chunk, TileRegister<6>{});
        if (chunk + 1 < chunks) add_chunk(chunk + 1, TileRegister<7>{});
      }
      each_sum([&](int i, auto total, auto /*values*/) {
        if (i < used) total.store(columns + i * kGroup, stride);
      });
    }
    values_are_staged_ = true;
  }

 private:
  static constexpr int kChunk = 2 * kTileRows;  // tokens that one instruction of the second product adds
  static constexpr int kChunks = kTile / kChunk;
  static constexpr int64_t kStagedKeys = 8 * kTilePairs;    // a span of a strip
  static constexpr int64_t kStagedValues = 4 * kTilePairs;  // a span of a chunk

  [[nodiscard]] Pair* keys_at(int64_t span, int quarter) const {
    return keys_ + (groups_ == 1 ? span % 2 : span) * kStagedKeys + quarter * 2 * kTilePairs;
  }

  [[nodiscard]] Pair* values_at(int64_t span, int chunk, int chunks) const {
    const int64_t step = span * chunks + chunk;
    return values_ + (groups_ == 1 ? step % 2 : step) * kStagedValues;
  }

  // As a [token][pair of columns] operand for each block.
  [[gnu::noinline]] static void stage_keys(const Span& span, const CacheRow* rows, Pair* target) {
    span.with_reader([=]<int Blocks>(const auto& read, __m512i(&values)[Blocks]) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int i = 0; i < kTileRows; ++i) {
        read(rows[i]);
        for (int j = 0; j < Blocks; ++j) store(target + j * kTilePairs + i * kBlockPairs, values[j]);
      }
    });
  }

  // As two [pair of tokens][column] operands for each block.
  [[gnu::noinline]] static void stage_values(const Span& span, const CacheRow* rows, Pair* target) {
    span.with_reader([=]<int Blocks>(const auto& read, __m512i(&values)[Blocks]) __attribute__((always_inline)) {
#pragma GCC unroll 2
      for (int i = 0; i < kTileRows; ++i) {
        __m512i first[Blocks];
        read(rows[2 * i]);
        for (int j = 0; j < Blocks; ++j) first[j] = values[j];
        read(rows[2 * i + 1]);
        for (int j = 0; j < Blocks; ++j) {
          Pair* place = target + 2 * j * kTilePairs + i * kBlockPairs;
          store(place, _mm512_unpacklo_epi16(first[j], values[j]));
          store(place + kTilePairs, _mm512_unpackhi_epi16(first[j], values[j]));
        }
      }
    });
  }

  // Turns a chunk's weights into a [row][pair of tokens] operand.
  static void pair_weights(const float* weights, int count, Pair* operand) {
    __m512i rows[kTileRows];
    LKV_UNROLLED for (int i = 0; i < kTileRows; ++i) rows[i] = paired_weights(weights, 2 * i, count);
    Amx::transpose(rows);
    LKV_UNROLLED for (int i = 0; i < kGroup; ++i) store(operand + i * kTileRows, rows[i]);
  }

  int groups_;
  CacheRow* rows_;  // the tile's; those past its end are `zeros_`, which is zero in every format
  uint8_t* zeros_;
  Pair* weights_;
  Pair* keys_;
  Pair* values_;
  bool values_are_staged_ = false;
};

}  // namespace

constinit const DecodeKernel kAmxKernel = TileLoop<Amx, AmxKernel>::entry("cpu_amx");
constinit const IndexKernel kAmxIndexer = IndexLoop<Amx, AmxKernel>::entry();

}  // namespace lkv::cpu
