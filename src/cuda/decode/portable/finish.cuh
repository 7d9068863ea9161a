// The end of a piece: the two crews add up their results, and each writes half of the rows.
#pragma once

#include "cuda/decode/portable/softmax.cuh"

namespace lkv::cuda::portable {

__device__ __forceinline__ PartialLayout partial_layout(const Problem& problem) {
  return {kRows, problem.cache.latent_dim / kPacketColumns};
}

// What a lane's first row has come to in both crews.
struct JoinedRow {
  float log_sum;
  float mine;  // the factors of the two crews' outputs
  float theirs;
};

template <class T>
__device__ __forceinline__ JoinedRow join(const Problem& problem, const Piece& piece, int head, Total mine,
                                          Total theirs) {
  constexpr float kDrop = 1 / T::Latent::kQueryLift;
  const float top = fmaxf(mine.reference, theirs.reference);
  const float2 shares = {ptx::ex2(mine.reference - top), ptx::ex2(theirs.reference - top)};
  const float sum = (shares.x * mine.sum + shares.y * theirs.sum) * kDrop;
  const float rounded_sum = (shares.x * mine.rounded_sum + shares.y * theirs.rounded_sum) * kDrop;
  const RowTotal total(problem, piece, head, top + (T::kQuantized ? kLift : 0), sum);
  const float correction = rounded_sum == 0 ? 1 : sum * ptx::rcp(rounded_sum);
  const float factor = total.normalizer * correction * T::kRestore * problem.cache.tensor_scale.get();
  return {total.log_sum, shares.x * factor, shares.y * factor};
}

// All workers call it. If any of them found the piece `spoiled`, all its rows become NaN.
template <class T>
__device__ __forceinline__ void finish(const Call& call, typename T::Shared& shared, Worker worker,
                                       const Assignment& assignment, const Softmax<T>& softmax, bool spoiled,
                                       const Output& out) {
  const Problem& problem = call.problem;
  const Piece& piece = assignment.piece;
  const auto thread = kCrewThreads * worker.crew + 32 * worker.quarter + worker.lane;
  const int partner = thread ^ kCrewThreads;

  softmax.write_totals(Seat(worker), shared.totals[worker.crew]);
  spoiled = ptx::barrier_any(kWorkerBarrier, kWorkerThreads, spoiled);
  Total mine = shared.totals[worker.crew][worker.row(0)];
  if (spoiled) mine.sum = NAN;

  const QueryRow row(call, piece.job, piece.first_row + smaller(worker.row(0), piece.rows - 1));
  const JoinedRow joined = join<T>(problem, piece, row.head, mine, shared.totals[worker.crew ^ 1][worker.row(0)]);
  const PartialLayout layout = partial_layout(problem);
  uint8_t* slot = call.partials + assignment.slot * layout.bytes();
  const bool whole = piece.whole();
  const bool writes = worker.row(0) < piece.rows && kQuarter * worker.quarter < problem.cache.latent_dim;
  if (writes && worker.quarter == 0 && worker.quad_lane() == 0) {
    if (whole) {
      write_lse(problem, row, joined.log_sum * kLn2);
    } else {
      reinterpret_cast<float*>(slot + layout.log_sums())[worker.row(0)] = joined.log_sum;
    }
  }

  // The second rows cross over in two rounds. In the second, a thread writes where it has just read.
#pragma unroll
  for (int round = 0; round < 2; ++round) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Sums* sent = &out[2 * round + i / 2][i % 2 * 2];
      shared.handover[i][round == 0 ? partner : thread] = {sent[0][2], sent[0][3], sent[1][2], sent[1][3]};
    }
    ptx::barrier_sync(kWorkerBarrier, kWorkerThreads);
#pragma unroll
    for (int octet = 2 * round; octet < 2 * round + 2; ++octet) {
      Columns packet;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float4 got = shared.handover[octet % 2 * 2 + half][round == 0 ? thread : partner];
        const float theirs[4] = {got.x, got.y, got.z, got.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int pair = 2 * half + i / 2;
          packet[T::Latent::value_in(pair, i % 2)] = out[octet][pair][i % 2] * joined.mine + theirs[i] * joined.theirs;
        }
      }
      const int column = worker.column<typename T::Latent>(octet) / kPacketColumns;
      if (!writes) continue;
      if (whole) {
        write_output(problem.out_type, row.in(problem.out), column, packet, 1);
      } else {
        write_partial(slot, layout, worker.row(0) * layout.row_packets + column, packet, 1);
      }
    }
  }
}

}  // namespace lkv::cuda::portable
