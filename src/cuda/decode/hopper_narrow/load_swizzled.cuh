// Loading a tile of 16-bit rows into the 128-byte swizzle. A group of rows that is whole and lies in one page comes by
// TMA, and any other by cp.async.
#pragma once

#include "cuda/decode/hopper_narrow/ring.cuh"
#include "cuda/ptx/control.cuh"

namespace lkv::cuda::narrow {

template <class T>
class SwizzledLoader : public RingWriter<T> {
 public:
  __device__ SwizzledLoader(const Call& call, const RowCopy& copy, const TensorMaps& maps, typename T::Shared& shared,
                            int warp)
      : Ring(copy, shared, warp), call_(call), maps_(maps) {}

  __device__ void load(const WorkItem& item, int first) {
    const Job job = item.job;
    const bool is_whole = copy_.whole_tiles && first + kTileTokens <= uniform(job.length);
    this->store_summary(is_whole ? load_whole_tile(job, first) : load_tile(job, first));
  }

 private:
  using Ring = RingWriter<T>;
  using Ring::acquire_stage, Ring::start_copies, Ring::full_barrier, Ring::copy_, Ring::shared_, Ring::stage_;
  using Rows = SwizzledRows<T>;
  static constexpr int kRopeLine = Rows::kLines - 1;

  [[nodiscard]] __device__ SharedTile<Rows> group_at(int token) const {
    return SharedTile<Rows>(shared_.rows).from(stage_.row(token));
  }

  __device__ TileSummary load_whole_tile(const Job& job, int first) const {
    const WholeTile tile(call_, job, first);
    const int page = uniform(static_cast<int>(tile.page));
    const int offset = uniform(static_cast<int>(tile.offset));
    acquire_stage(kTileTokens);
    start_copies([&](int begin, int end) {
#pragma unroll 2
      for (int token = begin; token < end; token += kGroupRows) copy_box(token, page, offset + token);
    });
    return tile.summary();
  }

  __device__ TileSummary load_tile(const Job& job, int first) const {
    TokenPlace places[kLaneTokens];
    locate_tokens<false>(call_, job, first + token_of(0), places);
    const TileSummary summary{{__ballot_sync(kAllLanes, places[0].live), __ballot_sync(kAllLanes, places[1].live)},
                              static_cast<uint32_t>(__any_sync(kAllLanes, places[0].bad || places[1].bad)),
                              0};
    // A group that comes by TMA has the bit of its first lane.
    uint32_t boxes = copy_.runs ? summary.live[0] & summary.live[1] : 0;
    boxes &= boxes >> 2;
    boxes &= boxes >> 1 & 0x11111111U;

    const CacheView& cache = call_.problem.cache;
    const uint8_t* latents[kLaneTokens];
    const uint8_t* ropes[kLaneTokens];
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      latents[i] = places[i].live ? cache.latent.row(places[i].page, places[i].offset) : nullptr;
      ropes[i] = places[i].live ? cache.rope.row(places[i].page, places[i].offset) : nullptr;
    }
    const auto page = static_cast<int>(places[0].page);
    const int offset = places[0].offset;
    acquire_stage(kGroupRows * __popc(boxes));
    start_copies([&](int begin, int end) {
      LKV_KEEP_ROLLED
      for (int token = begin; token < end; token += kGroupRows) {
        const int lane = token / kLaneTokens;
        if ((boxes >> lane & 1) != 0) {
          copy_box(token, Warp::shuffle(page, lane), Warp::shuffle(offset, lane));
        } else {
          copy_rows(token, latents, ropes);
        }
      }
    });
    ptx::copy_async_track(full_barrier());
    return summary;
  }

  __device__ void copy_box(int token, int page, int offset) const {
    if (!ptx::elect()) return;
    const int32_t corner[4] = {0, offset, 0, page};
    const SharedTile<Rows> group = group_at(token);
    ptx::tma_tensor_copy(group.at(), &maps_.latent, corner, full_barrier(), ptx::evict_first_policy());
    if (maps_.joined || call_.problem.cache.rope_dim == 0) return;
    ptx::tma_tensor_copy(group.at(0, kRopeLine, 0), &maps_.rope, corner, full_barrier(), ptx::evict_first_policy());
  }

  // Eight lanes copy a row, a line at a time. An absent row becomes zeros, since it still enters both products.
  __device__ void copy_rows(int token, const uint8_t* const (&latents)[kLaneTokens],
                            const uint8_t* const (&ropes)[kLaneTokens]) const {
    const int chunk = lane_index() % 8;
    const int pair = lane_index() / 8;
    const uint8_t* from[2 * kLaneTokens];
#pragma unroll
    for (int i = 0; i < 2 * kLaneTokens; ++i) {
      const uint8_t* own = i < kLaneTokens ? latents[i] : ropes[i - kLaneTokens];
      from[i] = bits_as<const uint8_t*>(Warp::shuffle(bits_as<uint64_t>(own), token / kLaneTokens + pair));
    }
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const uint32_t to = group_at(token).at(kLaneTokens * pair + i, 0, chunk);
      const bool is_live = from[i] != nullptr;
      ptx::copy_lines_or_zeros<kRopeLine, kAtomBytes>(to, from[i] + 16 * chunk, is_live);
      ptx::copy_async_or_zero(to + kRopeLine * kAtomBytes, from[kLaneTokens + i] + 16 * chunk,
                              is_live && 8 * chunk < call_.problem.cache.rope_dim);
    }
  }

  const Call& call_;
  const TensorMaps& maps_;
};

}  // namespace lkv::cuda::narrow
