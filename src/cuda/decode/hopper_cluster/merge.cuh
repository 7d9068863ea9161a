// From the teams' sums to the output. A block's two teams add theirs up, and send each strip straight to the shared
// memory of the block that merges it. A block that has its cluster to itself writes the output instead.
#pragma once

#include "cuda/decode/hopper_cluster/products.cuh"
#include "cuda/ptx/cluster.cuh"

namespace lkv::cuda::cluster {

template <class T>
class Merger {
 public:
  __device__ Merger(const Arguments& arguments, const Call& call, typename T::Shared& shared, Place place)
      : arguments_(arguments), call_(call), shared_(shared), place_(place) {}

  __device__ static void prepare(typename T::Shared& shared) {
    if (threadIdx.x == 0) {
      ptx::mbarrier_init(ptx::shared_address(&shared.inbox.filled), 1);
      expect_warps(shared.handed_over, kTeams * kSlabs);
    }
    __syncwarp();
  }

  // Tells the cluster that this block's inbox is free. ptx::cluster_wait() waits until all are.
  __device__ void open_inbox() const {
    const uint32_t bytes = own_strips() * arguments_.blocks * Inbox::kStripBytes;
    if (threadIdx.x == 0 && bytes > 0) ptx::mbarrier_arrive_expect(filled(), bytes);
    __syncwarp();
    ptx::cluster_arrive();
  }

  // Of each pair of rows, a team finishes one and hands the other over.
  __device__ void send(const Output<T::kRowGroups>& out, uint32_t phase) const {
    const auto thread = threadIdx.x % kTeamThreads;
    auto& own = shared_.teams[place_.team];
    const auto& other = shared_.teams[1 - place_.team];
#pragma unroll
    for (int i = 0; i < 2 * T::kRowGroups; ++i) {
      const auto theirs = [&](int column) { return out.at(i / 2, 1, column); };
      own.outputs[i / 2][i % 2][thread] = {theirs(i % 2 * 4), theirs(i % 2 * 4 + 1), theirs(i % 2 * 4 + 2),
                                           theirs(i % 2 * 4 + 3)};
    }
    // racecheck loses track of a block's barrier once its teams have passed unequal numbers of their own.
    signal(shared_.handed_over);
    wait(shared_.handed_over, phase);
#pragma unroll
    for (int group = 0; group < T::kRowGroups; ++group) {
      const int row = place_.swapped(kGroup * group + 2 * quad_lane());
      State state{own.totals[row].row_max, own.totals[row].sum};
      const MergeWeights weights = state.merge({other.totals[row].row_max, other.totals[row].sum});
      const float4 runs[2] = {other.outputs[group][0][thread], other.outputs[group][1][thread]};
      const Columns theirs = {runs[0].x, runs[0].y, runs[0].z, runs[0].w, runs[1].x, runs[1].y, runs[1].z, runs[1].w};
      Columns packet;
#pragma unroll
      for (int i = 0; i < kPacketColumns; ++i) {
        packet[i] = out.at(group, 0, i) * weights.mine + theirs[i] * weights.theirs;
      }
      const int strip = place_.slab * T::kRows + row;
      if (arguments_.blocks == 1) {
        write_packet(strip, quad_index(), packet, state, shared_.queries.output_scale);
      } else {
        send_packet(strip, packet, state.normalizer() * shared_.queries.output_scale, state.lse());
      }
    }
  }

  // A lane adds up one packet of kMergeDepth blocks, and the lanes that share a packet then add theirs.
  __device__ void merge(uint32_t phase) const {
    const int lane_bits = arguments_.merge_lane_bits;
    const int warp_packets = 32 >> lane_bits;
    const int first_block = (lane_index() >> (5 - lane_bits)) * kMergeDepth;
    const uint32_t packets = own_strips() * kStripPackets;
    LKV_KEEP_ROLLED
    for (uint32_t first = place_.warp * warp_packets; first < packets; first += kThreads >> lane_bits) {
      const uint32_t packet = first + (lane_index() & (warp_packets - 1));
      const uint32_t own_strip = min(packet, packets - 1) / kStripPackets;
      ptx::mbarrier_wait(filled(), phase);
      gpu::StoredPacket stored[kMergeDepth];
#pragma unroll
      for (int i = 0; i < kMergeDepth; ++i) {
        const uint32_t at = min(first_block + i, arguments_.blocks - 1) * arguments_.block_strips + own_strip;
        const uint2 header = shared_.inbox.exponent_and_log_sum[at];
        stored[i] = {shared_.inbox.packets[at][packet % kStripPackets], header.x,
                     first_block + i < arguments_.blocks ? bits_as<float>(header.y) : -INFINITY};
      }
      gpu::MergedPacket<Warp> merged;
      merged.template add<true>(stored, kMergeDepth, warp_packets);
      merged.add_lanes(warp_packets);
      if (packet >= packets || first_block > 0) continue;
      write_packet(place_.rank * arguments_.block_strips + own_strip, packet % kStripPackets, merged.values,
                   merged.state, 1);
    }
  }

 private:
  using Inbox = cluster::Inbox<T::kRows>;
  using State = BasicSoftmaxState<gpu::BinaryLog<Warp>>;

  [[nodiscard]] __device__ uint32_t filled() const { return ptx::shared_address(&shared_.inbox.filled); }

  [[nodiscard]] __device__ int own_strips() const {
    if (arguments_.blocks == 1) return 0;
    return clamp(T::kRows * kSlabs - place_.rank * arguments_.block_strips, 0, arguments_.block_strips);
  }

  // `values` times `scale` were added under the same weights as `state`.
  __device__ void write_packet(uint32_t strip, uint32_t number, const Columns& values, State state, float scale) const {
    const uint32_t row = strip % T::kRows;
    const RowFacts facts = shared_.queries.rows[row];
    if (facts.out == nullptr) return;
    RowTotal total(state.row_max, state.sum);
    if (call_.problem.sink != nullptr) total.add_sink(call_.problem, shared_.queries.sinks[row]);
    const uint4 pairs = gpu::bf16_packet<Warp>(values, total.normalizer * scale);
    const uint32_t column = strip / T::kRows * kSlabColumns + Output<T::kRowGroups>::first_column(number);
    auto* to = reinterpret_cast<uint2*>(facts.out + 2 * column);
    __builtin_assume(__isGlobal(to));
    to[0] = {pairs.x, pairs.y};
    to[2] = {pairs.z, pairs.w};
    if (column == 0 && facts.lse != nullptr) *facts.lse = total.log_sum * kLn2;
  }

  // A strip's packets are in the lanes of one quad_lane(), and share an exponent.
  __device__ void send_packet(int strip, const Columns& packet, float factor, float log_sum) const {
    const float largest = max_over_lanes(gpu::largest_magnitude(packet), 4, 32);
    const gpu::StoredPacket stored = gpu::stored_packet<Warp>(packet, largest, factor);
    const int owner = arguments_.by_block_strips(strip);
    const int at = (place_.rank - owner) * arguments_.block_strips + strip;
    const auto in_owner = [&](const void* own) { return ptx::in_block(ptx::shared_address(own), owner); };
    const uint32_t barrier = in_owner(&shared_.inbox.filled);
    ptx::send(in_owner(&shared_.inbox.packets[at][quad_index()]), stored.values, barrier);
    if (quad_index() != 0) return;
    ptx::send(in_owner(&shared_.inbox.exponent_and_log_sum[at]), uint2{stored.exponent, bits_as<uint32_t>(log_sum)},
              barrier);
  }

  const Arguments& arguments_;
  const Call& call_;
  typename T::Shared& shared_;
  Place place_;
};

}  // namespace lkv::cuda::cluster
