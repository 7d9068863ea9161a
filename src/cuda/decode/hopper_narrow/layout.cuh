// The narrow kernel's sizes and shared memory. docs/kernels.md has its design.
#pragma once

#include <type_traits>

#include "cuda/decode/hopper_narrow/narrow.hpp"
#include "cuda/decode/hopper_narrow/row_copy.hpp"
#include "cuda/decode/work_queue.cuh"
#include "cuda/dequant/formats.cuh"
#include "cuda/ptx/shared.cuh"

namespace lkv::cuda::narrow {

// Four warpgroups work on tiles: first those for the values, then those for the scores. The fifth has the producers,
// and its last warp walks the schedule.
constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = 32 * kGroupWarps;
constexpr int kWorkerWarps = 4 * kGroupWarps;
constexpr int kProducers = kGroupWarps - 1;
constexpr int kWarps = kWorkerWarps + kGroupWarps;

// Half of the workers stage a query, or do a merge.
constexpr int kHalfWarps = kWorkerWarps / 2;
constexpr int kHalfThreads = 32 * kHalfWarps;

// The producers give up some of the registers that a block starts with.
constexpr int kLaunchRegisters = 96;
constexpr int kProducerRegisters = 48;

constexpr int kSharedBytes = 227 * 1024;
constexpr int kMaxStages = 6;

// Each score warpgroup has a barrier of its own.
enum NamedBarrier : uint8_t { kValueBarrier = 1, kWrittenBarrier, kScoreBarrier, kGroupBarrier };

// Bit l of live[i] stands for token 2 l + i of a tile.
struct alignas(16) TileSummary {
  uint32_t live[2];
  uint32_t bad;  // an index points outside the cache
  float hazard;  // MXFP4: the largest factor, enlarged where small blocks lost bits
};

// What the producer learns about a tile.
template <class Scales>
struct StageMetadata {
  TileSummary summary;
};
template <bool ScalesRope>
struct StageMetadata<E8m0Scales<ScalesRope>> {
  TileSummary summary;
  uint32_t drops[kTileTokens][4];
  float2 factors[kTileTokens];  // latent, rope
  uint16_t rope_drops[kTileTokens];
};

// What a score warp's fp16 weights failed to hold, and left to its residuals.
enum Loss : uint8_t { kUnwatched = 0, kNoLoss = 1, kUnderflow = 2, kOverflow = 4 };

// Arrays with a number for each query row have rows r and r + 8 side by side. Then a thread of either product finds its
// own rows in one vector.
__device__ constexpr int place_of_row(int row) { return (row & 16) | (row & 7) << 1 | (row >> 3 & 1); }

template <Format Id, int Rows, int LatentDim>
struct Traits : FormatTraits<Id> {
  using Cache = FormatTraits<Id>;
  using Latent = typename Cache::Latent;
  using Rope = typename Cache::Rope;
  using Scales = typename Cache::Scales;
  using Cache::kFloatScales;
  using Cache::kQuantized;
  static constexpr int kRows = Rows;
  static constexpr int kLatent = LatentDim;
  static constexpr int kOctets = kLatent / 32;  // of one token, in one lane of a score warp
  static constexpr int kSums = kRows / 2;       // a thread's share of a tile's scores
  static constexpr int kScoreRows = kRows / 4;  // that those belong to
  static constexpr int kValueWarps = kLatent / 64;
  static constexpr int kScoreGroups = (kWorkerWarps - kValueWarps) / kGroupWarps;
  static constexpr PartialLayout kPartial{kRows, kLatent / kPacketColumns};

  // The score warps leave 4-bit codes behind as bytes, so that they are decoded only once.
  static constexpr bool kExpands = Latent::kBits == 4;
  // A bf16 rope part may meet an fp16 query, which takes two bf16 terms.
  static constexpr int kRopeTerms = kQuantized && Rope::kBits == 16 ? 2 : 1;
  static constexpr bool kResiduals = Latent::kOperand == Element::kF16;
  // All 16-bit rows start in the same bank. So some lanes load two vectors in the opposite order, and swap them back.
  static constexpr bool kStaggers = Latent::kBits == 16;

  static constexpr int kValueRegisters = kRows > 16 ? 112 : kExpands && kScoreGroups == 2 ? 88 : 96;
  static constexpr int kScoreRegisters =
      (5 * kLaunchRegisters - kProducerRegisters - (4 - kScoreGroups) * kValueRegisters) / kScoreGroups;

  static constexpr int kLatentBytes = kLatent * Latent::kBits / 8 + Scales::kRowBytes;
  static constexpr int kRowBytes = kLatentBytes + 64 * Rope::kBits / 8;  // at most
  static constexpr int kSlabBytes = kRows * 128;                         // 64 columns of the query

  using Metadata = StageMetadata<Scales>;

  // Four 8 x 8 matrices, as stmatrix leaves them and ldmatrix takes them.
  using Fragment = uint4[32];

  // What a score warpgroup hands to the value warps. Each of its warps has 16 tokens: one step of the second product.
  struct Handoff {
    Fragment weights[kGroupWarps][kRows / 16];
    std::conditional_t<kResiduals, Fragment[kGroupWarps][kRows / 16], uint4> residuals;
    Loss losses[kGroupWarps];  // a score warp writes its residuals only if it has one
    alignas(16) float row_maxes[kRows];
    float totals[kRows][kGroupWarps];  // each warp's sums of weights, with its last tile of a work item
    uint16_t ratios[kFloatScales ? 4 : 1][kFloatScales ? kTileTokens : 8];
    // [four blocks][first or second half of each octet][first or second token][see place_of_bytes]
    uint4 bytes[kExpands ? kOctets / 4 : 1][2][2][kExpands ? kGroupThreads : 1];
  };

  struct Fixed {
    uint8_t query[kLatent / 64 + kRopeTerms][kSlabBytes];
    alignas(16) float query_factors[kRows];
    int seen[kRows];
    float peaks[kGroupWarps][kRows];
    WorkQueue<kWarps> work;
    uint64_t first_asked[kMaxStages], loaded[kMaxStages], scored[kMaxStages], weighed[kMaxStages], used[kMaxStages];
    uint64_t scorers_met;
  };

  // A stage is a tile's place in a ring of rows, and its notes. Where the value warps read the rows, it is freed with
  // its handoff. Otherwise each score warpgroup writes a handoff while one more is read.
  static constexpr int kFreeBytes = kSharedBytes - ceil_div<int>(sizeof(Fixed), 128) * 128;
  static constexpr int kStageBytes = kTileTokens * kRowBytes + sizeof(Metadata);
  static constexpr int kWholeStages =
      min<int>(kExpands ? (kFreeBytes - (kScoreGroups + 1) * sizeof(Handoff)) / kStageBytes
                        : kFreeBytes / (kStageBytes + sizeof(Handoff)),
               kMaxStages);
  // What room two stages leave holds the start of a third, so tiles may wrap around the ring.
  static constexpr bool kWraps = kWholeStages == 2;
  static constexpr int kStages = kWraps ? 3 : kWholeStages;
  static constexpr int kHandoffs = kExpands ? kScoreGroups + 1 : kStages;
  static constexpr int kRingRows =
      kWraps ? (kFreeBytes - 3 * (sizeof(Handoff) + sizeof(Metadata))) / (kWarpTokens * kRowBytes) * kWarpTokens
             : kStages * kTileTokens;
  static_assert(kStages >= kProducers && kRingRows >= kScoreGroups * kTileTokens);

  struct Shared : Fixed {
    // Rows lie as they do in the cache: a copy that shifts them within a 128-byte line loses an eighth of its speed.
    alignas(128) uint8_t rows[kRingRows * kRowBytes];
    Metadata metadata[kStages];
    Handoff handoffs[kHandoffs];
  };
};

// A tile's stage, and where its rows lie.
template <class T>
class StageCursor : public PipelineState<T::kStages> {
 public:
  __device__ StageCursor(const RowCopy& copy, int tile)
      : PipelineState<T::kStages>{tile}, copy_(copy), first_row_(wrapped(tile * kTileTokens)) {}

  __device__ void step(int tiles = 1) {
    PipelineState<T::kStages>::step(tiles);
    for (int i = 0; i < tiles; ++i) first_row_ = wrapped(first_row_ + kTileTokens);
  }

  [[nodiscard]] __device__ int row(int token) const {
    return T::kWraps ? wrapped(first_row_ + token) : this->index * kTileTokens + token;
  }

 private:
  [[nodiscard]] __device__ int wrapped(int row) const { return row >= copy_.ring_rows ? row - copy_.ring_rows : row; }

  const RowCopy& copy_;
  int first_row_;
};

// The place before another. Before the first, that is a phase which counts as over.
template <int Size>
__device__ __forceinline__ PipelineState<Size> places_before(const PipelineState<Size>& cursor, int places) {
  if (cursor.index < places) return {cursor.index + Size - places, cursor.phase ^ 1};
  return {cursor.index - places, cursor.phase};
}

__device__ __forceinline__ int quad_index() { return lane_index() / 4; }
__device__ __forceinline__ int quad_lane() { return lane_index() % 4; }

// The first of a quad's two among its score warp's tokens. The other is 8 further on.
__device__ __forceinline__ int token_of_quad(const RowCopy& copy, int quad) {
  return static_cast<int>(copy.quad_rows >> 4 * quad & 7);
}

// Where in a handoff the lane `quad_lane` of a quad leaves its bytes. Two quads store together, and the same lane of
// eight quads is loaded together.
__device__ constexpr int place_of_bytes(int warp, int quad, int quad_lane) {
  return 32 * warp + 8 * quad_lane + (quad ^ 2 * quad_lane);
}

// A score thread's rows of an array that is ordered by place_of_row.
template <class Value, int Count>
__device__ __forceinline__ void load_rows(Value (&mine)[Count], const Value* all) {
#pragma unroll
  for (int first = 0; first < Count; first += 4) {
    uint32_t words[4];
    load_words(words, ptx::shared_address(all + 4 * first) + 16 * quad_lane());
#pragma unroll
    for (int i = 0; i < 4; ++i) mine[first + i] = bits_as<Value>(words[i]);
  }
}

template <int Count>
__device__ __forceinline__ void store_rows(float* all, const float (&mine)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; i += 4) {
    ptx::store_shared(ptx::shared_address(all + 4 * i) + 16 * quad_lane(),
                      float4{mine[i], mine[i + 1], mine[i + 2], mine[i + 3]});
  }
}

}  // namespace lkv::cuda::narrow
