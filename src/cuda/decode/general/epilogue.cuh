// The epilogue: the teams' results meet in shared memory, and are written as the output or as a split-KV partial
// result.
#pragma once

#include "cuda/decode/general/tiles.cuh"

namespace lkv::cuda::general {

using gpu::kMaxRowPackets;

// They take the place of the team's values.
__device__ __forceinline__ void store_accumulators(const Output& out, ValueTile& values) {
  const auto own = SharedTile<Accumulators>(values).from(0, 0, threadIdx.x % kTeamThreads);
#pragma unroll
  for (int slab = 0; slab < kLatentSlabs; ++slab) {
#pragma unroll
    for (int i = 0; i < kRows / 2; i += 4) {
      own.store(float4{out[slab][i], out[slab][i + 1], out[slab][i + 2], out[slab][i + 3]}, slab, i / 4, 0);
    }
  }
}

// One row's softmax over both teams' tiles.
struct MergedRow {
  float log_sum;
  float factors[kMaxTeams] = {};  // of each team's accumulators

  __device__ MergedRow(const Problem& problem, const WorkItem& item, int row, int head, int teams,
                       const Shared& shared) {
    const auto sum_of = [](float4 parts) { return ((parts.x + parts.y) + (parts.z + parts.w)) * (1 / kLift); };
    const float offset = fmaxf(shared.offsets[0][row], shared.offsets[teams - 1][row]);
    float exact = 0;
    float rounded = 0;
#pragma unroll
    for (int team = 0; team < kMaxTeams; ++team) {
      if (team >= teams) continue;
      factors[team] = ptx::ex2(shared.offsets[team][row] - offset);
      exact += factors[team] * sum_of(shared.totals[team][row].exact);
      rounded += factors[team] * sum_of(shared.totals[team][row].rounded);
    }
    const RowTotal total(problem, item, head, offset + kLiftExponent, exact);
    log_sum = total.log_sum;
    const float normalizer = exact == 0 ? 0 : total.normalizer * (exact * ptx::rcp(rounded));
#pragma unroll
    for (float& factor : factors) factor *= normalizer;
  }
};

// Where a thread finds its packet of two neighbouring rows among a team's accumulators. Four of the team's threads had
// those columns: two in each of two warps.
class PacketPlace {
 public:
  __device__ PacketPlace(uint32_t row, uint32_t packet)
      : offset_(Accumulators::offset(packet / 8, row / 8, packet % 2 * 64 + packet % 8 / 2 * 8 + row % 8 / 2)) {}

  // Adds the team's share of the two rows that lie `rows` further on, a multiple of 8.
  __device__ __forceinline__ void add(const ValueTile& sums, int rows, const float (&factors)[2],
                                      Columns (&packets)[2]) const {
#pragma unroll
    for (int column = 0; column < kPacketColumns; column += 2) {
      const uint32_t from =
          later_chunk(offset_, column / 4 * 4) + Accumulators::offset(0, rows / 8, column / 2 % 2 * 32);
      const auto four = ptx::load_shared<float4>(ptx::shared_address(sums) + from);
      packets[0][column] += four.x * factors[0];
      packets[1][column] += four.y * factors[1];
      packets[0][column + 1] += four.z * factors[0];
      packets[1][column + 1] += four.w * factors[1];
    }
  }

 private:
  uint32_t offset_;
};

// By both teams. The first `teams` teams have stored their results, which lack the factor `scale`.
__device__ __forceinline__ void write_rows(const Call& call, PartialLayout layout, const QueuedItem& queued, int teams,
                                           float scale, const Shared& shared, const ValueTile* results) {
  const Problem& problem = call.problem;
  const WorkItem& item = queued.item;
  const uint32_t thread = pinned(threadIdx.x) % kConsumerThreads;
  const bool whole = uniform(static_cast<int>(item.whole())) != 0;
  uint8_t* slot = call.partials + queued.slot * layout.bytes();

  // In every warp, lane r has row r.
  const int own = min(static_cast<int>(thread % 32), item.rows - 1);
  const QueryRow query(call, item.job, item.first_row + own);
  const MergedRow merged(problem, item, own, query.head, teams, shared);
  const int64_t out_offset = query.in(problem.out) - problem.out.base;
  const bool writes_total = static_cast<int>(thread) == own;
  if (writes_total && whole) write_lse(problem, query, merged.log_sum * kLn2);
  if (writes_total && !whole) reinterpret_cast<float*>(slot + layout.log_sums())[own] = merged.log_sum;

  const auto packet = static_cast<int>(thread % kMaxRowPackets);
  const int first_row = uniform(static_cast<int>(thread / kMaxRowPackets * 2));
  const PacketPlace place(first_row, packet);
  const int rows = uniform(packet < layout.row_packets ? item.rows : 0);
#pragma unroll
  for (int first = 0; first < kRows; first += 2 * kConsumerThreads / kMaxRowPackets) {
    const int row = first + first_row;
    if (row >= rows) break;
    Columns packets[2] = {};
#pragma unroll
    for (int team = 0; team < kMaxTeams; ++team) {
      const float factors[2] = {Warp::shuffle(merged.factors[team], row), Warp::shuffle(merged.factors[team], row + 1)};
      if (team < teams) place.add(results[team], first, factors, packets);
    }
#pragma unroll
    for (int i = 0; i < 2 && row + i < rows; ++i) {
      if (whole) {
        uint8_t* to = problem.out.base + Warp::shuffle(out_offset, row + i);
        gpu::write_output<Warp>(problem.out_type, to, packet, packets[i], scale);
      } else {
        gpu::write_partial<Warp>(slot, layout, (row + i) * layout.row_packets + packet, packets[i], scale);
      }
    }
  }
}

}  // namespace lkv::cuda::general
