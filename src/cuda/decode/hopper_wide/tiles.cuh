// The wide kernel's shared memory, and the layouts through which the kernel addresses it.
//
// A stage holds 64 rows of 576 16-bit values: either a tile of tokens or a work item's queries. Its parts are:
//
//   octet   8 values of one row, 16 bytes
//   slab    64 columns, so 8 octets or one 128-byte line of each row. Slabs 0 to 7 are latent, and slab 8 is rope
//   group   8 rows, which one value warp loads
//   atom    one slab of one group, 1 KB, in the 128-byte swizzle: row r keeps its octet o at position o ^ r
//
//   | group 0: atom of slab 0 | atom of slab 1 | ... | atom of slab 8 | group 1: atom of slab 0 | ...
//
// A group's atoms lie back to back, so that one TMA box can fill them from eight consecutive rows of the cache.
#pragma once

#include <cstddef>

#include "cuda/decode/hopper_wide/config.cuh"
#include "cuda/decode/hopper_wide/small_weights.cuh"
#include "cuda/decode/tile.cuh"

namespace lkv::cuda::wide {

constexpr int kOctetBytes = 16;
constexpr int kGroups = kRows / kGroupRows;
constexpr int kStepColumns = 16;  // the K of one wgmma, and the width of one ldmatrix or stmatrix
constexpr int kStepBytes = 2 * kStepColumns;
constexpr int kSlabSteps = kSlabColumns / kStepColumns;
static_assert(kRows == kTileTokens, "a stage holds either a block of queries or a tile");
static_assert(kGroups == kValueWarps, "each value warp loads one group of every stage");

// The coordinates of a swizzled tile. A view can start at a Group or a Slab, since the swizzle repeats in every atom.
struct Group {
  int index;
};
struct Slab {
  int index;
};
struct Octet {  // in the view's first slab
  uint32_t row;
  uint32_t index;
};
// A warp that needn't know where each value belongs passes over atoms in storage order, in sweeps of an octet a lane.
struct Sweep {
  static constexpr int kBytes = 32 * kOctetBytes;
  static constexpr int kPerAtom = kAtomBytes / kBytes;
  int byte;

  __device__ constexpr Sweep(int index, int lane) : byte(index * kBytes + kOctetBytes * lane) {}
};

template <int Slabs>
struct Swizzled {
  static constexpr int kGroupBytes = Slabs * kAtomBytes;

  __device__ static constexpr uint32_t offset() { return 0; }
  __device__ static constexpr uint32_t offset(Group group) { return group.index * kGroupBytes; }
  __device__ static constexpr uint32_t offset(Slab slab) { return slab.index * kAtomBytes; }
  __device__ static constexpr uint32_t offset(Sweep sweep) { return sweep.byte; }
  __device__ static constexpr uint32_t offset(Octet octet) {
    return octet.row / kGroupRows * kGroupBytes + octet.row % kGroupRows * kLineBytes +
           (octet.index ^ octet.row % kGroupRows) * kOctetBytes;
  }
};

using StageLayout = Swizzled<kSlabs>;
using RopeQueryLayout = Swizzled<1>;
using StageTile = SharedTile<StageLayout>;
using RopeQueryTile = SharedTile<RopeQueryLayout>;

// The softmax weights, [query row][token]. They overwrite the tile's rope slab, which only the scores needed.
constexpr int kWeightSlab = kRopeSlab;
static_assert(kTileTokens == kSlabColumns, "a tile's weights fill one slab");

// The latent slabs from which one value warpgroup computes its half of the output. Its epilogue overwrites them.
constexpr int kHalfSlabs = kRopeSlab / 2;
__device__ __forceinline__ StageTile half_of(StageTile stage, int half) { return stage.from(Slab{half * kHalfSlabs}); }

// A lane's addresses for moving 16 rows with ldmatrix or stmatrix, a step of 16 columns at a time. This is no Layout,
// because within a slab the swizzle makes a step an XOR on the lane's address and not a sum.
class Fragments {
 public:
  __device__ Fragments(StageTile tile, Octet mine) : first_(tile.at(mine)) {}

  [[nodiscard]] __device__ uint32_t at(int step) const {
    return (first_ ^ step % kSlabSteps * kStepBytes) + step / kSlabSteps * kAtomBytes;
  }

 private:
  uint32_t first_;
};

// The wgmma descriptors of a tile whose columns are summed over: the keys, the rope queries and the weights.
class KMajorOperand {
 public:
  template <int Slabs>
  __device__ explicit KMajorOperand(SharedTile<Swizzled<Slabs>> tile)
      : first_(ptx::descriptor(tile.at(), kOctetBytes, Swizzled<Slabs>::kGroupBytes, ptx::Swizzle::k128)) {}

  [[nodiscard]] __device__ ptx::Descriptor at(int step) const {
    return first_ + static_cast<uint32_t>(step / kSlabSteps * kAtomBytes + step % kSlabSteps * kStepBytes);
  }

 private:
  ptx::Descriptor first_;
};

// The wgmma descriptors of a tile whose rows are summed over, 16 tokens a step: the values.
class MnMajorOperand {
 public:
  __device__ explicit MnMajorOperand(StageTile tile)
      : first_(ptx::descriptor(tile.at(), kAtomBytes, StageLayout::kGroupBytes, ptx::Swizzle::k128)) {}

  [[nodiscard]] __device__ ptx::Descriptor at(int step) const {
    return first_ + StageLayout::offset(Group{step * kStepColumns / kGroupRows});
  }

 private:
  ptx::Descriptor first_;
};

// Where a group's rows land when they are copied from global memory. Every 128 bytes of the rows fill one atom,
// whatever the codec, and the latent codes end where the rope slab begins. So 16-bit values land in their final places,
// and narrower codes can be dequantized in place, from slab 0 up, without overwriting any that are still to be read.
template <int Bits>
struct Landing {
  static constexpr int kLatentSlab = kRopeSlab - kLatent * Bits / 8 / kLineBytes;
  static constexpr int kBytes = (kSlabs - kLatentSlab) * kAtomBytes;  // TMA always fills the whole rope slab too

  __device__ static StageTile latent(StageTile group) { return group.from(Slab{kLatentSlab}); }
  __device__ static StageTile rope(StageTile group) { return group.from(Slab{kRopeSlab}); }
};

// A lane dequantizes a quarter of one row of its warp's group. Eight neighbouring lanes take different rows, so that
// the swizzle spreads them over all banks. The layouts below are such a lane's views of the group.
__device__ __forceinline__ uint32_t group_row() { return lane() % kGroupRows; }
__device__ __forceinline__ uint32_t quarter() { return lane() / kGroupRows; }

// Where the swizzle puts this byte of the lane's row. One multiplication gives both the start of the row's line and
// the three bits that the swizzle flips in it.
__device__ __forceinline__ uint32_t swizzled_byte(uint32_t byte) {
  return group_row() * (kLineBytes + kOctetBytes) ^ byte;
}

// The lane's 16 bytes of landed codes in each step. A row's four lanes take half of a line in one step.
struct LandedCodes {
  __device__ static uint32_t offset(int step) {
    return step / 2 * kAtomBytes + (swizzled_byte(16 * quarter()) ^ step % 2 * (kLineBytes / 2));
  }
};

// The lane's 8 bytes of a 4-bit rope part, which has only 32 bytes a row.
struct LandedRopeNibbles {
  __device__ static uint32_t offset() { return swizzled_byte(8 * quarter()); }
};

// The consecutive octets that the lane makes of the codes of one step.
struct DequantizedOctets {
  uint32_t first_byte;

  // Each of a row's lanes has 16 values, so together they make one slab.
  __device__ static DequantizedOctets of_one_slab() { return {2 * kOctetBytes * quarter()}; }
  // Each has 32 values, so together they make two slabs.
  __device__ static DequantizedOctets of_two_slabs() {
    return {quarter() / 2 * kAtomBytes | quarter() % 2 * (4 * kOctetBytes)};
  }

  [[nodiscard]] __device__ uint32_t offset(int octet) const { return swizzled_byte(first_byte) ^ kOctetBytes * octet; }
};

// The same memory in another layout.
template <class Layout>
__device__ __forceinline__ SharedTile<Layout> view_as(StageTile tile, Layout layout) {
  return SharedTile<Layout>(tile.at(), layout);
}

struct StageMetadata {
  // The producers write these. The masks have a byte for each group, and a bit for each of its rows.
  alignas(16) uint8_t live[kGroups];  // the token exists
  uint8_t bad[kGroups];               // its page or slot index points outside the cache
  uint32_t residual;                  // the stage holds rounding residuals, which only add to the next stage's scores
  float largest_values[kGroups];      // see Producer::bound_values
  // The score warps write these.
  alignas(4) WeightKind least_kinds[kScoreWarps];
  float rescales[kRows];  // what the output so far must be multiplied by, as the row max has moved
  float factors[kRows];   // what normalizes the output, with a work item's last tile
};
static_assert(offsetof(StageMetadata, bad) == 8, "the score warps read both masks with one 16-byte load");

struct Shared {
  uint8_t stages[kStages][kGroups * StageLayout::kGroupBytes];
  uint8_t rope_queries[kGroups][RopeQueryLayout::kGroupBytes];  // the queries' latent part is in registers
  StageMetadata metadata[kStages];
  int32_t seen[kRows];  // how many of the request's tokens each query row may attend to
  WorkQueue<kWarps> work;

  // The pipeline's mbarriers. A named barrier of the value warps, kProducerBarrier, tells that a stage is empty.
  uint64_t landed[kValueWarps];     // this warp's copies have arrived, and it may dequantize or fence them
  uint64_t full[kStages];           // the stage is ready for the score warps
  uint64_t score_started[kStages];  // its score product has been issued
  uint64_t scored[kStages];         // its weights and rescales are ready for the value warps

  [[nodiscard]] __device__ StageTile stage(int index) const { return StageTile(stages[index]); }
};
static_assert(sizeof(Shared) <= 227 * 1024, "a block on Hopper can have 227 KB of shared memory");

}  // namespace lkv::cuda::wide
