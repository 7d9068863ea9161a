// The loader warps. Each fills one stage, again and again: a lane finds one token, and then neighbouring lanes copy it
// together.
#pragma once

#include "cuda/decode/portable/layout.cuh"
#include "cuda/ptx/copy.cuh"

namespace lkv::cuda::portable {

// Each lane's copies arrive, and then the warp once more for what it wrote itself.
constexpr int kLoadArrivals = 32 + 1;

template <class T>
class Loader {
 public:
  __device__ Loader(const Call& call, typename T::Shared& shared, int stage)
      : call_(call), shared_(shared), stage_(stage) {}

  __device__ void run() {
    int skip = stage_;  // stages until this warp's turn
    for_each_piece(shared_.plan, [&](const Assignment& assignment) {
      const Stretch stretch(assignment.piece);
      int token = stretch.begin + skip * kStageTokens;
      for (; token < stretch.end; token += T::kStages * kStageTokens) load_stage(assignment.piece.job, token);
      skip = (token - stretch.end) / kStageTokens;
    });
    wait_until_drained();  // neither a copy nor an arrival may be left behind
  }

 private:
  __device__ void load_stage(const Job& job, int first_token) {
    const CacheView& cache = call_.problem.cache;
    const TokenPlace place = locate(call_, job, first_token + lane_index());
    const uint32_t live = __ballot_sync(kAllLanes, place.live);
    typename T::Scales scales;
    if (place.live) scales.fetch(cache, cache.scales.row(place.page, place.offset), call_.scales_end);

    typename T::Stage& stage = shared_.stages[stage_];
    const uint32_t rows = ptx::shared_address(stage.rows);
    const uint8_t* latent = row_in(cache.latent, place, cache.latent_dim);
    const uint8_t* rope = row_in(cache.rope, place, cache.rope_dim);
    wait_until_drained();
    copy_part<T::kLatentBytes>(rows, latent, cache.latent_dim * T::Latent::kBits / 8, live);
    copy_part<T::kRopeBytes>(rows + T::kLatentBytes, rope, cache.rope_dim * T::Rope::kBits / 8, live);
    ptx::copy_async_arrive(ptx::shared_address(&stage.loaded));

    write_scales(scales, stage);
    stage.bias[lane_index()] = place.bias();
    arrive(stage.loaded);
    filled_ = true;
  }

  __device__ void wait_until_drained() const {
    if (filled_) ptx::barrier_sync(kDrainedBarrier + stage_, kDrainedThreads);
  }

  // A copy that reads nothing still takes an address.
  [[nodiscard]] __device__ const uint8_t* row_in(const Plane& plane, const TokenPlace& place, int columns) const {
    if (place.live && columns > 0) return plane.row(place.page, place.offset);
    return reinterpret_cast<const uint8_t*>(call_.counters);
  }

  // Absent tokens and columns still enter both products, so they become zeros.
  template <int Bytes>
  __device__ static void copy_part(uint32_t to, const uint8_t* lanes_row, int stored_bytes, uint32_t live) {
    constexpr int kLanes = smaller(Bytes / 16, 8);  // of one token
    const int token = lane_index() / kLanes;
    const int byte = lane_index() % kLanes * 16;
    to += T::row_offset(token) + byte;
#pragma unroll(Bytes > 256 ? 2 : kLanes)
    for (int first = 0; first < kStageTokens; first += 32 / kLanes) {
      const auto address = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(lanes_row), first + token);
      const uint8_t* from = bits_as<const uint8_t*>(address) + byte;
      const bool is_live = (live >> token & 1U << first) != 0;
#pragma unroll
      for (int i = 0; i < Bytes; i += 16 * kLanes) {
        // A part is whole, half or absent, so a long one needs only one comparison for each half.
        const bool stored = (Bytes <= 128 ? byte : i - i % (Bytes / 2)) < stored_bytes;
        ptx::copy_async_or_zero(to + T::row_offset(first) + i, from + i, is_live && stored);
      }
    }
  }

  // A word for each quarter, and then the rope part's. Columns that the row lacks get zeros.
  __device__ void write_scales(const typename T::Scales& scales, typename T::Stage& stage) const {
    const CacheView& cache = call_.problem.cache;
    if constexpr (T::kMxScales || T::kFloatScales) {
#pragma unroll
      for (int i = 0; i < kCrewWarps; ++i) {
        stage.scales[i][lane_index()] = i * kQuarter < cache.latent_dim ? scales.word(i) : 0;
      }
    }
    if constexpr (T::Rope::kBits == 4) {
      const uint32_t word = cache.latent_dim == kLatent ? scales.word(kCrewWarps) : scales.word(kCrewWarps / 2);
      stage.scales[kCrewWarps][lane_index()] = word & ((1U << cache.rope_dim / kMxBlock * 8) - 1);
    }
  }

  const Call& call_;
  typename T::Shared& shared_;
  int stage_;
  bool filled_ = false;
};

}  // namespace lkv::cuda::portable
