// A wave's tokens on their way from the page table, through registers, into LDS.
#pragma once

#include "gpu/addressing.cuh"
#include "hip/decode/tiles.cuh"

namespace lkv::hip {

// Looks up a token with each lane, so pages of any size and sparse slots take the same path. A token that is not there
// gets the address of zeros, so no unused byte is ever read.
template <class T>
class TokenFinder {
 public:
  // The job's length is cut to the work item's end.
  __device__ TokenFinder(const Call& call, const Job& job, int first_token, const Role& role)
      : job_(job),
        token_(first_token + Wave::lane() / kWaveTokens * kRoundTokens + role.wave * kWaveTokens +
               Wave::lane() % kWaveTokens),
        lookup_(call, job_, token_) {}

  // Publishes the tokens of kLookupRounds rounds from this one on, and starts to look up those after them.
  __device__ void publish(const Call& call, int round, TokenAddresses& addresses, TokenBiases& biases) {
    const CacheView& cache = call.problem.cache;
    const gpu::TokenPlace place = lookup_.place(call);
    const auto address = [&](const Plane& plane, bool is_there) {
      const uint8_t* row = plane.row(place.page, static_cast<uint32_t>(place.offset));
      return is_there ? row : kZeros;
    };
    const int lane = Wave::lane();
    addresses.latent[lane] = address(cache.latent, place.live);
    addresses.rope[lane] = address(cache.rope, place.live && cache.rope_dim > 0);
    if constexpr (T::kBlockScales) addresses.scales[lane] = address(cache.scales, place.live);
    biases.of[TokenBiases::first_of(round) + lane] = place.bias();
    token_ += kLookupRounds * kRoundTokens;
    lookup_ = gpu::Lookup(call, job_, token_);
    sync_wave();
  }

 private:
  Job job_;
  int token_;
  gpu::Lookup lookup_;
};

// The addresses of the rows that a lane takes part in.
struct LaneAddresses {
  Vector<uint64_t, kLaneRows> latent;
  Vector<uint64_t, kLaneRows> rope;
  Vector<uint64_t, kLaneRows> scales;

  __device__ LaneAddresses(const TokenAddresses& addresses, uint32_t round) {
    const uint32_t first = round % kLookupRounds * kWaveTokens + Wave::lane() / kRowLanes * kLaneRows;
    const auto read = [&](const auto& plane) { return *reinterpret_cast<const decltype(latent)*>(plane + first); };
    latent = read(addresses.latent);
    rope = read(addresses.rope);
    scales = read(addresses.scales);
  }
};

// Holds a round's codes in registers while the round before is multiplied. In place of the columns that a narrower row
// lacks it loads others of the same row again, which the query's zeros cancel.
template <class T>
class RowLoader {
 public:
  __device__ explicit RowLoader(const CacheView& cache)
      : second_half_(cache.latent_dim - kLatentColumns / 2),
        rope_column_(row_lane() * kLaneRopePackets * kPacketColumns & max(cache.rope_dim - 1, 0)),
        rope_block_(cache.rope_dim > 0 ? (cache.latent_dim + rope_column_) / kMxBlock : 0) {}

  // Only starts the loads, of the lane's row `i`.
  __device__ void load(int i, const LaneAddresses& addresses) {
    Row& row = rows_[i];
    const auto* latent = reinterpret_cast<const uint8_t*>(addresses.latent[i]) + row_lane() * LatentCodes::kBytes;
    const auto* rope = reinterpret_cast<const uint8_t*>(addresses.rope[i]);
    const auto* scales = reinterpret_cast<const uint8_t*>(addresses.scales[i]);
    keep_order();
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const uint32_t half = run < kRuns / 2 ? 0 : second_half_;
      const int within = run % (kRuns / 2) * kRowLanes;
      row.latent[run].load(latent + half / kPacketColumns * LatentCodes::kPacketBytes + within * LatentCodes::kBytes,
                           scales + row_lane() + half / kMxBlock + within);
    }
    row.rope.load(rope + rope_column_ / kPacketColumns * T::RopeCodes::kPacketBytes, scales + rope_block_);
    if constexpr (T::kFloatScales) row.float_scale = load_global<float>(scales + row_lane() % kPanels * sizeof(float));
    keep_order();
  }

  // Widens the lane's row `i` into LDS.
  __device__ void store(int i, const Role& role, SharedStorage& shared) const {
    const Row& row = rows_[i];
    const uint32_t token = role.wave * kWaveTokens + Wave::lane() / kRowLanes * kLaneRows + i;
    TokenRow& target = shared.rows[token];
    row.rope.wait();
    NanMarks nans;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      Packet packets[T::kRun];
      row.latent[run].widen(packets, nans);
      scatter(packets, target.latent + run * T::kRun * kRowLanes);
    }
    Packet packets[kLaneRopePackets];
    row.rope.widen(packets, nans);
    nans.apply(packets[kLaneRopePackets - 1]);
    scatter(packets, target.rope);
    if constexpr (T::kFloatScales) {
      auto* scales = reinterpret_cast<float*>(&shared.float_scales.of(token));
      if (row_lane() < kPanels) scales[row_lane()] = row.float_scale * T::kUnit;
    }
  }

 private:
  using LatentCodes = typename T::LatentCodes;
  static constexpr int kRuns = kLatentPackets / (T::kRun * kRowLanes);

  struct Row {
    LatentCodes latent[kRuns];
    typename T::RopeCodes rope;
    float float_scale;
  };

  __device__ static uint32_t row_lane() { return Wave::lane() % kRowLanes; }

  template <int Count>
  __device__ static void scatter(const Packet (&packets)[Count], Packet* first) {
#pragma unroll
    for (int i = 0; i < Count; ++i) first[i * kRowLanes + row_lane()] = packets[i];
  }

  Row rows_[kLaneRows];
  uint32_t second_half_;  // its first column
  uint32_t rope_column_;
  uint32_t rope_block_;
};

}  // namespace lkv::hip
