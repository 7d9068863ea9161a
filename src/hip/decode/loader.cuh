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
  // The job's length is cut to the stretch's end.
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
    addresses.rope[lane] = address(cache.rope, place.live && (T::kTailColumns > 0 || cache.rope_dim > 0));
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
      : lane_(fresh(thread_index()) & (Wave::kLanes - 1)),
        second_half_((T::kFixedWidths ? kLatentColumns : cache.latent_dim) - kLatentColumns / 2),
        rope_column_(T::kTailColumns > 0 ? shared_run_lane() * kRunColumns
                                         : row_lane() * kLaneRopePackets * kPacketColumns & max(cache.rope_dim - 1, 0)),
        rope_block_(cache.rope_dim > 0 ? block_of(cache.latent_dim + rope_column_) : 0) {}

  // Only starts the loads, of the lane's row `i`.
  __device__ void load(int i, const LaneAddresses& addresses) {
    Row& row = rows_[i];
    const auto* latent = reinterpret_cast<const uint8_t*>(addresses.latent[i]);
    const auto* rope = reinterpret_cast<const uint8_t*>(addresses.rope[i]);
    const auto* scales = reinterpret_cast<const uint8_t*>(addresses.scales[i]);
    keep_order();
#pragma unroll
    for (int run = 0; run < kCodedRuns; ++run) {
      const uint32_t own = (T::kTailColumns > 0 && run == kRuns - 1 ? shared_run_lane() : row_lane()) * kRunColumns;
      const uint32_t half = run < kRuns / 2 ? 0 : second_half_;
      const uint32_t within = run % (kRuns / 2) * kRowLanes * kRunColumns;
      row.latent[run].load(latent + bytes_before(own) + bytes_before(half) + bytes_before(within),
                           scales + block_of(own) + block_of(half) + block_of(within));
    }
    if constexpr (kLoadsRope) {
      row.rope.load(rope + rope_column_ / kPacketColumns * T::RopeCodes::kPacketBytes, scales + rope_block_);
    }
    if constexpr (T::kFloatScales) row.float_scale = load_global<float>(scales + row_lane() % kPanels * sizeof(float));
    keep_order();
  }

  // Widens the lane's row `i` into LDS.
  __device__ void store(int i, const Role& role, SharedStorage& shared) const {
    const Row& row = rows_[i];
    const uint32_t token = role.wave * kWaveTokens + lane_ / kRowLanes * kLaneRows + i;
    TokenRow& target = shared.rows[token];
    kLoadsRope ? row.rope.wait() : row.latent[kCodedRuns - 1].wait();
    NanMarks nans;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      Packet packets[T::kRun];
      if (run < kCodedRuns) row.latent[run].widen(packets, nans);
      if constexpr (T::kTailColumns > 0) {
        if (run == kRuns - 1 && row_lane() + kTailLanes >= kRowLanes) row.rope.widen(packets, nans);
      }
      if (!T::kHasRope && run == kRuns - 1) nans.apply(packets[T::kRun - 1]);
      scatter(packets, target.latent + run * T::kRun * kRowLanes);
    }
    if constexpr (T::kHasRope) {
      Packet packets[kLaneRopePackets];
      row.rope.widen(packets, nans);
      nans.apply(packets[kLaneRopePackets - 1]);
      scatter(packets, target.rope);
    }
    if constexpr (T::kFloatScales) {
      auto* scales = reinterpret_cast<float*>(&shared.float_scales.of(token));
      if (row_lane() < kPanels) scales[row_lane()] = row.float_scale * T::kUnit;
    }
  }

 private:
  using LatentCodes = typename T::LatentCodes;
  static constexpr int kRunColumns = T::kRun * kPacketColumns;
  static constexpr int kRuns = kLatentColumns / (kRunColumns * kRowLanes);
  static constexpr int kCodedRuns = ceil_div(kLatentColumns - T::kTailColumns, kRunColumns* kRowLanes);
  static constexpr int kTailLanes = T::kTailColumns / kRunColumns;
  static constexpr bool kLoadsRope = T::kHasRope || T::kTailColumns > 0;
  static_assert(kTailLanes == 0 || kTailLanes == kRowLanes || 2 * kTailLanes == kRowLanes);

  struct Row {
    LatentCodes latent[kCodedRuns];
    typename T::RopeCodes rope;
    float float_scale;
  };

  [[nodiscard]] __device__ uint32_t row_lane() const { return lane_ % kRowLanes; }

  // A value tail may take only half of the last run's lanes. Each lane then loads a piece of both halves, and keeps
  // one.
  [[nodiscard]] __device__ uint32_t shared_run_lane() const { return row_lane() % max(int{kTailLanes}, 1); }

  __device__ static uint32_t bytes_before(uint32_t column) {
    return column / kPacketColumns * LatentCodes::kPacketBytes;
  }
  __device__ static uint32_t block_of(uint32_t column) { return T::kBlocks.index_of(static_cast<int32_t>(column)); }

  template <int Count>
  __device__ void scatter(const Packet (&packets)[Count], Packet* first) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) first[i * kRowLanes + row_lane()] = packets[i];
  }

  Row rows_[kLaneRows];
  uint32_t lane_;
  uint32_t second_half_;  // its first column
  uint32_t rope_column_;
  uint32_t rope_block_;
};

}  // namespace lkv::hip
