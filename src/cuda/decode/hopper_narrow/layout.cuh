// The narrow kernel's sizes, and the storage of its shared memory. tiles.cuh has the layouts within that storage, and
// docs/narrow-kernel.md the design.
#pragma once

#include <type_traits>

#include "cuda/decode/hopper_narrow/narrow.hpp"
#include "cuda/decode/hopper_narrow/row_copy.hpp"
#include "cuda/decode/work_queue.cuh"
#include "cuda/dequant/formats.cuh"
#include "cuda/ptx/shared.cuh"

namespace lkv::cuda::narrow {

// The first four warpgroups are consumers: first the value warps, then the score warps. The fifth has three producer
// warps, and a last warp that runs the tile scheduler.
constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = 32 * kGroupWarps;
constexpr int kConsumerWarps = 4 * kGroupWarps;
constexpr int kProducers = kGroupWarps - 1;
constexpr int kWarps = kConsumerWarps + kGroupWarps;

// Staging a query takes half of the consumer warps, and so does a combine task.
constexpr int kHalfWarps = kConsumerWarps / 2;
constexpr int kHalfThreads = 32 * kHalfWarps;

// Registers for each thread. The producers give up some of those that a block starts with, for the consumers to take.
constexpr int kLaunchRegisters = 96;
constexpr int kProducerRegisters = 48;

constexpr int kSharedBytes = 227 * 1024;
constexpr int kMaxStages = 6;

// Score warpgroup g uses kGroupBarrier + g.
enum NamedBarrier : uint8_t { kValueBarrier = 1, kWrittenBarrier, kScoreBarrier, kGroupBarrier };

struct alignas(16) TileSummary {
  uint32_t live[2];  // bit l of live[i] is set if token 2 l + i of the tile is present
  uint32_t bad;      // an index points outside the cache
  // With e8m0 scales: the largest factor of any token, which tells whether fp16 operands are exact enough. It is
  // enlarged for a token whose small blocks lost bits.
  float largest_factor;
};

// What the producer tells the consumers about the tile in a stage. E8m0Scales::Fitted explains drops and factors.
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

// Whether a score warp's weights left the range of fp16. If so, it has written what they lost as residuals.
enum Loss : uint8_t { kUnchecked = 0, kNoLoss = 1, kUnderflow = 2, kOverflow = 4 };

template <class Codes>
constexpr bool kIsE2m1 = std::is_same_v<Codes, E2m1Codes>;

template <Format Id, int Rows, int LatentDim>
struct Traits : FormatTraits<Id> {
  using Cache = FormatTraits<Id>;
  using Latent = typename Cache::Latent;
  using Rope = typename Cache::Rope;
  using Scales = typename Cache::Scales;
  using Cache::kFloatScales;
  using Cache::kQuantized;
  static constexpr Format kFormat = Id;
  static constexpr int kRows = Rows;
  static constexpr int kLatent = LatentDim;
  static constexpr int kOctets = kLatent / 32;  // groups of eight values that a score lane has of one token
  static constexpr int kSums = kRows / 2;       // a thread's share of a tile's scores
  static constexpr int kScoreRows = kRows / 4;  // the query rows that those belong to
  static constexpr int kValueWarps = kLatent / 64;
  static constexpr int kScoreGroups = (kConsumerWarps - kValueWarps) / kGroupWarps;
  static constexpr PartialLayout kPartial{kRows, kLatent / kPacketColumns};

  // The score warps pass e2m1 codes on to the value warps as e5m2 bytes, so that they are decoded only once.
  static constexpr bool kExpands = kIsE2m1<Latent>;
  // The query may be fp16, which one bf16 cannot hold. So for a bf16 rope part, it is split into two bf16 terms.
  static constexpr int kRopeTerms = kQuantized && std::is_same_v<Rope, Bf16Codes> ? 2 : 1;
  // fp16 weights can underflow. See residual.cuh.
  static constexpr bool kResiduals = Latent::kOperand == Element::kF16;
  // Block scales take each token's largest operand to the top of fp16's range. A weight that underflows can then matter
  // only if the token that set the row max is mostly zeros, which is rare. So with e8m0 scales, where the kernel has no
  // instruction to spare, the checks for underflow only start once such a token may have set it.
  static constexpr bool kChecksOnDemand = Cache::kMxScales;
  // 16-bit rows are operands as they are. They lie in the 128-byte swizzle, and both products take them by ldmatrix.
  static constexpr bool kSwizzled = !kQuantized;
  // See row_filler.cuh. Beside expanded bytes, its row would take the room of a stage.
  static constexpr bool kFillsByTma = !kExpands;
  using Maps = std::conditional_t<kSwizzled, TensorMaps, NoMaps>;

  static constexpr int kValueRegisters = kRows > 16 ? 112 : kExpands && kScoreGroups == 2 ? 88 : 96;
  static constexpr int kScoreRegisters =
      (5 * kLaunchRegisters - kProducerRegisters - (4 - kScoreGroups) * kValueRegisters) / kScoreGroups;

  static constexpr int kLatentBytes = kLatent * Latent::kBits / 8 + Scales::kRowBytes;
  static constexpr int kRowBytes = kLatentBytes + 64 * Rope::kBits / 8;  // at most
  static constexpr int kSlabBytes = kRows * 128;                         // 64 columns of the query

  using Metadata = StageMetadata<Scales>;

  // Four 8 x 8 matrices, as stmatrix leaves them and ldmatrix takes them.
  using Fragment = uint4[32];

  // The buffer in which a score warpgroup passes a tile to the value warps. Each score warp fills in 16 tokens, which
  // are one step of the value product.
  struct Handoff {
    Fragment weights[kGroupWarps][kRows / 16];
    std::conditional_t<kResiduals, Fragment[kGroupWarps][kRows / 16], uint4> residuals;
    Loss losses[kGroupWarps];  // a score warp writes its residuals only if it reports a loss
    alignas(16) float row_maxes[kRows];
    float totals[kRows][kGroupWarps];  // each warp's sums of weights, written with its last tile of a work item
    // [block][token]: a float block scale divided by its token's magnitude, in fp16
    uint16_t ratios[kFloatScales ? 4 : 1][kFloatScales ? kTileTokens : 8];
    // [four blocks][first or second half of each octet][first or second token][ExpandedBytes::slot]
    uint4 bytes[kExpands ? kOctets / 4 : 1][2][2][kExpands ? kGroupThreads : 1];
  };

  struct Fixed {
    uint8_t query[kLatent / 64 + kRopeTerms][kSlabBytes];  // as QuerySlabs
    alignas(16) float query_factors[kRows];                // times a row's sum gives its score, in base 2
    float query_errors[kRows];        // the most that fp16 has moved a score by, for each unit of a cache value
    int seen[kRows];                  // how many tokens a row may attend to
    float peaks[kGroupWarps][kRows];  // each warp's row maxima over one tile
    WorkQueue<kWarps> work;
    uint64_t first_issued[kMaxStages];  // the copies of a stage's first tile have been issued
    uint64_t stage_full[kMaxStages];    // its rows and metadata have arrived
    uint64_t stage_empty[kMaxStages];   // with kExpands: the score warps, its only readers, are done with it
    uint64_t handoff_full[kMaxStages];
    uint64_t handoff_empty[kMaxStages];
    uint64_t query_sync;
    uint4 idle_row[kFillsByTma ? kLatent / kPacketColumns : 1];
  };

  // A pipeline stage is a tile's place in the ring of rows, and its metadata. Where the value warps read the rows
  // themselves, each stage has a handoff, and both are released together. With kExpands, there is a handoff for each
  // score warpgroup to write, and one more for the value warps to read.
  static constexpr int kRingAlignment = kSwizzled ? kAtomBytes : kLineBytes;
  static constexpr int kFreeBytes = kSharedBytes - ceil_div<int>(sizeof(Fixed), kRingAlignment) * kRingAlignment;
  static constexpr int kStageBytes = kTileTokens * kRowBytes + sizeof(Metadata);
  static constexpr int kWholeStages =
      min<int>(kExpands ? (kFreeBytes - (kScoreGroups + 1) * sizeof(Handoff)) / kStageBytes
                        : kFreeBytes / (kStageBytes + sizeof(Handoff)),
               kMaxStages);
  // Where only two whole stages fit, the room left over holds the start of a third, and tiles wrap around the ring.
  static constexpr bool kWraps = kWholeStages == 2;
  static constexpr int kStages = kWraps ? 3 : kWholeStages;
  static constexpr int kHandoffs = kExpands ? kScoreGroups + 1 : kStages;
  static constexpr int kRingRows =
      kWraps ? (kFreeBytes - 3 * (sizeof(Handoff) + sizeof(Metadata))) / (kWarpTokens * kRowBytes) * kWarpTokens
             : kStages * kTileTokens;
  static_assert(kStages >= kProducers && kRingRows >= kScoreGroups * kTileTokens);

  struct Shared : Fixed {
    // Rows are not padded: a TMA copy that shifts them within a 128-byte line loses an eighth of its speed.
    alignas(kRingAlignment) uint8_t rows[kRingRows * kRowBytes];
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

// The state `places` steps before `cursor`. Before the first step, that is a phase which an mbarrier reports as
// complete, so a wait on it returns at once.
template <int Size>
__device__ __forceinline__ PipelineState<Size> places_before(const PipelineState<Size>& cursor, int places) {
  if (cursor.index < places) return {cursor.index + Size - places, cursor.phase ^ 1};
  return {cursor.index - places, cursor.phase};
}

// A quad has two of its score warp's 16 tokens. This is the first, and the other is 8 further on.
__device__ __forceinline__ int token_of_quad(const RowCopy& copy, int quad) {
  return static_cast<int>(copy.quad_rows >> 4 * quad & 7);
}

}  // namespace lkv::cuda::narrow
