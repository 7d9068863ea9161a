// The general kernel's warps, and the layouts of its shared memory. docs/general-kernel.md has its design.
#pragma once

#include "cuda/decode/general/general.hpp"
#include "cuda/decode/work_queue.cuh"
#include "cuda/dequant/row_reader.cuh"
#include "cuda/ptx/operands.cuh"

namespace lkv::cuda::general {

// A team is a warpgroup that attends whole tiles by itself, with a softmax of its own. Each of its warps reads 16 of a
// tile's tokens, and accumulates 16 of each slab's output columns.
constexpr int kMaxTeams = 2;
constexpr int kTeamWarps = 4;
constexpr int kTeamThreads = 32 * kTeamWarps;
constexpr int kConsumerWarps = kMaxTeams * kTeamWarps;
constexpr int kConsumerThreads = 32 * kConsumerWarps;
constexpr int kWarpTokens = kTileTokens / kTeamWarps;

constexpr int kSlabSteps = 4;  // a step is the K of one matrix instruction: 16 columns, or 16 tokens

// Team t uses kTeamBarrier + t.
enum NamedBarrier : uint8_t { kConsumerBarrier = 1, kWrittenBarrier, kCombineBarrier, kTeamBarrier };

// Both products have the query rows on their N side. So accumulator i of either has this row, and the first or the
// second of the thread's two tokens or output columns.
__device__ constexpr int own_row(int i) { return i / 4 * 2 + i % 2; }
__device__ constexpr int side_of(int i) { return i / 2 % 2; }
__device__ __forceinline__ int row_of(int own) { return own / 2 * 8 + 2 * quad_lane() + own % 2; }

// (slab, row, chunk): a line of 64 operands for each row, in the 128-byte swizzle. The order of a sum is free, so the
// operands lie as the lanes hold them: word c of chunk 4 o + p is pair p of lane c's octet o.
template <int Rows>
struct Slabs {
  __device__ static constexpr uint32_t offset(uint32_t slab, uint32_t row = 0, uint32_t chunk = 0) {
    return (slab * Rows + row) * kLineBytes + (chunk ^ row % 8) * 16;
  }
};
using QuerySlabs = Slabs<kRows>;
using ValueSlabs = Slabs<kTileTokens>;

// From the address of a chunk in a line, that of the chunk so many further on. The two numbers share no bit.
__device__ __forceinline__ uint32_t later_chunk(uint32_t address, int chunks) { return address ^ 16 * chunks; }

// (eight tokens, eight query rows, byte): 8 x 8 matrices, each with a token's weights in 16 bytes.
using WeightMatrices = Strided<kRows / 8 * 128, 128, 1>;

// (slab, eight query rows, thread): a team's accumulators, four at a time. The epilogue reads those of every eighth
// thread together, and the XOR spreads them over the banks.
struct Accumulators {
  __device__ static constexpr uint32_t offset(uint32_t slab, uint32_t rows, uint32_t thread) {
    return 16 * ((slab * (kRows / 8) + rows) * kTeamThreads + (thread ^ (thread / 8 % 4 | thread / 64 * 4)));
  }
};

// What both kernels keep there, apart from the values.
struct Shared {
  // A team's sums of weights for each row, by warp.
  struct Totals {
    float4 exact;
    float4 rounded;
  };

  uint8_t query[kMaxSlabs][kRows][kLineBytes];
  uint8_t weights[kMaxTeams][kTileTokens * kRows * 2];
  alignas(16) float peaks[kMaxTeams][kRows][kTeamWarps];
  Totals totals[kMaxTeams][kRows];
  float offsets[kMaxTeams][kRows];
  TokenRange visible[kRows];  // what each row attends, in a dense call
};

// A tile's values, and after a work item its team's accumulators.
using ValueTile = uint8_t[kLatentSlabs][kTileTokens][kLineBytes];

// A thread's two tokens of a tile, and what is added to their scores.
template <class Row>
struct TileRows {
  Row rows[2];
  float biases[2];
};

__device__ __forceinline__ void sync_consumers() { ptx::barrier_sync(kConsumerBarrier, kConsumerThreads); }

// A thread's share of one tile's scores, and of its team's output.
using Scores = float[kRows / 2];
using Output = Scores[kLatentSlabs];

// The left operand of one step: [2 * half of the step + token].
using StepOperand = uint32_t[4];
using SlabSteps = StepOperand[kSlabSteps];

}  // namespace lkv::cuda::general
