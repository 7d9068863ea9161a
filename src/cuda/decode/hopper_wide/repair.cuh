// With an fp16 cache the weights are fp16 too, and shared memory has no room for their residuals. So the value warps
// bound what underflowing weights can have lost, and recompute in fp32 the rare row that is too small to hide it.
#pragma once

#include "cuda/decode/exact_score.cuh"
#include "cuda/decode/hopper_wide/layout.cuh"
#include "cuda/decode/residual.cuh"

namespace lkv::cuda::wide {

// Raises `largest`, a pair of fp16 magnitudes, by a lane's share of `Bytes` of shared memory.
template <int Bytes>
__device__ __forceinline__ void follow_largest_values(uint32_t from, uint32_t& largest) {
  constexpr uint32_t kUnsigned = 0x7fff7fffU;
#pragma unroll 4
  for (int byte = 0; byte < Bytes; byte += 32 * sizeof(uint4)) {
    const auto values = ptx::load_shared<uint4>(from + sizeof(uint4) * lane() + byte);
    largest = __vimax3_u16x2(largest, values.x & kUnsigned, values.y & kUnsigned);
    largest = __vimax3_u16x2(largest, values.z & kUnsigned, values.w & kUnsigned);
  }
}

// One warp attends a piece for one row, and each lane writes the packet of the output that it names.
__device__ __forceinline__ void recompute_row(const Call& call, const Assignment& assignment, int row, int packet) {
  const Problem& problem = call.problem;
  const Piece& piece = assignment.piece;
  const QueryRow query(call, piece.job, piece.first_row + row);
  const int end = smaller(piece.end_tile * kTileTokens, query.seen(problem, piece.job));
  MergedPacket merged;
  LKV_KEEP_ROLLED
  for (int first = piece.first_tile * kTileTokens; uniform(end - first) > 0; first += 32) {
    const TokenPlace place = locate(call, piece.job, first + lane_index());
    float score = -INFINITY;
    if (place.live && first + lane_index() < end) score = exact_score<Fp16>(problem, query, place);
    const uint8_t* values = problem.cache.latent.row(place.page, place.offset);
    merged.raise_to(fmaxf(merged.reference, max_over_lanes(score, 1, 32)));
    LKV_KEEP_ROLLED
    for (int token = 0; token < 32; ++token) {
      const float theirs = __shfl_sync(kAllLanes, score, token);
      const auto* packets = bits_as<const uint4*>(__shfl_sync(kAllLanes, bits_as<uint64_t>(values), token));
      if (theirs != -INFINITY) merged.add({packets[packet], kUnitPacketExponent, theirs});
    }
  }
  const RowTotal total(problem, piece, query.head, merged.reference, merged.sum);
  if (piece.whole()) {
    write_output(problem.out_type, query.in(problem.out), packet, merged.values, total.normalizer);
  } else {
    write_partial(call.partials + assignment.slot * partial_layout().bytes(), partial_layout(),
                  row * partial_layout().row_packets + packet, merged.values, total.normalizer);
  }
  __syncwarp();
}

}  // namespace lkv::cuda::wide
