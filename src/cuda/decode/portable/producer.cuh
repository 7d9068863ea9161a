// The producer warps, which fill the stages in rotation. Each lane looks up one token's address, and then several lanes
// copy each row together with cp.async, so that the reads are coalesced.
#pragma once

#include "cuda/decode/portable/tiles.cuh"
#include "cuda/ptx/copy.cuh"

namespace lkv::cuda::portable {

template <class T>
class Producer {
 public:
  __device__ Producer(const Call& call, SharedStorage<T>& shared, int producer)
      : call_(call), shared_(shared), stage_{producer} {}

  __device__ void run() {
    int skip = stage_.index;  // how many of the next stages belong to other producers
    for_each_work_item(shared_.work, [&](const QueuedItem& queued) {
      const TokenRange range(queued.item);
      int token = range.begin + skip * T::kStageTokens;
      const auto look_up = [&] { return Lookup(call_, queued.item.job, token + lanes_token()); };
      Lookup lookup = look_up();
      while (token < range.end) {
        start_stage(lookup.place(call_));
        token += T::kProducers * T::kStageTokens;
        lookup = look_up();  // for the next stage, while the copies are in flight
        ptx::copy_async_wait<0>();
        signal(shared_.stage_full[stage_.index]);
        stage_.step(T::kProducers);
      }
      skip = (token - range.end) / T::kStageTokens;
    });
  }

 private:
  using Rows = SharedTile<RowLayout<T>>;

  __device__ static int lanes_token() { return lane_index() % T::kStageTokens; }

  __device__ void start_stage(const TokenPlace& place) {
    const CacheView& cache = call_.problem.cache;
    const uint32_t live = __ballot_sync(kAllLanes, place.live);
    typename T::Scales scales;
    if (place.live) scales.fetch(cache, cache.scales.row(place.page, place.offset), call_.scales_end);

    Stage<T>& stage = shared_.stages[stage_.index];
    const Rows latent_rows = latent_tile<RowLayout<T>>(stage);
    const Rows rope_rows = rope_tile<RowLayout<T>>(stage);
    const uint8_t* latent = row_in(cache.latent, place, cache.latent_dim);
    const uint8_t* rope = row_in(cache.rope, place, cache.rope_dim);
    wait(shared_.stage_empty[stage_.index], stage_.phase ^ 1);
    copy_part<T::kLatentBytes>(latent_rows, latent, cache.latent_dim * T::Latent::kBits / 8, live);
    copy_part<T::kRopeBytes>(rope_rows, rope, cache.rope_dim * T::Rope::kBits / 8, live);
    ptx::copy_async_commit();

    write_scales(scales, stage);
    if (lane_index() < T::kStageTokens) stage.bias[lane_index()] = place.bias();
  }

  // cp.async takes an address even when it only writes zeros, so an absent row gets one that is always valid.
  [[nodiscard]] __device__ const uint8_t* row_in(const Plane& plane, const TokenPlace& place, int columns) const {
    if (place.live && columns > 0) return plane.row(place.page, place.offset);
    return reinterpret_cast<const uint8_t*>(call_.counters);
  }

  // Copies the latent or the rope part of every token. Absent tokens and columns still enter both products, so they are
  // filled with zeros. `live` has a bit for each token that is present.
  template <int Bytes>
  __device__ static void copy_part(Rows rows, const uint8_t* lanes_row, int stored_bytes, uint32_t live) {
    constexpr int kLanes = min(Bytes / 16, 8);  // that copy one token
    const int token = lane_index() / kLanes;
    const int byte = lane_index() % kLanes * 16;
    const Rows to = rows.from(token, byte);
    // A part is stored at full width, at half width or not at all, so a long one needs only one test for each half.
    const uint32_t wanted[2] = {(Bytes <= 128 ? byte : 0) < stored_bytes ? live >> token : 0,
                                Bytes / 2 < stored_bytes ? live >> token : 0};
#pragma unroll
    for (int first = 0; first < T::kStageTokens; first += 32 / kLanes) {
      const auto address = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(lanes_row), first + token);
      const uint8_t* from = bits_as<const uint8_t*>(address) + byte;
#pragma unroll
      for (int i = 0; i < Bytes; i += 16 * kLanes) {
        ptx::copy_async_or_zero(to.at(first, i), from + i, wanted[2 * i / Bytes] & 1U << first);
      }
    }
  }

  // Each lane writes its own token's scales, a word of them for each quarter. Absent columns get all zero bits.
  __device__ void write_scales(const typename T::Scales& scales, Stage<T>& stage) const {
    const CacheView& cache = call_.problem.cache;
    if constexpr (T::kBlockScales) {
#pragma unroll
      for (int i = 0; i < kScoreGroupWarps; ++i) {
        const uint32_t word = i * kQuarter < cache.latent_dim ? scales.word(i) : 0;
        if constexpr (T::kMxScales) write_multipliers<4>(word, 4 * i, stage.scales);
        if constexpr (T::kFloatScales) write_float_scale(__uint_as_float(word), i, stage.scales);
      }
    }
    if constexpr (T::kMxScales && T::kScalesRope) {
      const uint32_t word =
          cache.latent_dim == kLatent ? scales.word(kScoreGroupWarps) : scales.word(kScoreGroupWarps / 2);
      write_multipliers<2>(word & ((1U << cache.rope_dim / kMxBlock * 8) - 1), kLatent / kMxBlock, stage.scales);
    }
  }

  __device__ static void write_float_scale(float scale, int block, FloatStageScales& to) {
    const uint32_t rounded = ptx::bf16x2_from_floats(scale, 0);
    to.of_block[block][lane_index()] = scale;
    to.terms[block][0].at(lane_index()) = static_cast<uint16_t>(rounded);
    to.terms[block][1].at(lane_index()) = static_cast<uint16_t>(bf16_remainders({scale, 0}, rounded));
  }

  template <int Count>
  __device__ static void write_multipliers(uint32_t scales, int first_block, MxStageScales& to) {
#pragma unroll
    for (int i = 0; i < Count; i += 2) {
      const uint32_t pair = Dequantizer<E2m1Codes>::multipliers(ptx::prmt(scales, 0, i == 0 ? 0x4140 : 0x4342));
      to.of_block[first_block + i].at(lane_index()) = static_cast<uint16_t>(pair);
      to.of_block[first_block + i + 1].at(lane_index()) = static_cast<uint16_t>(pair >> 16);
    }
  }

  const Call& call_;
  SharedStorage<T>& shared_;
  PipelineState<kStages<T>> stage_;
};

}  // namespace lkv::cuda::portable
