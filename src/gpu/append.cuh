// Quantizes rows and scatters them into a cache. A decode step appends few rows, so the time is latency: a row, its
// slot and the scale are all loaded at once, and the store is the only other access.
#pragma once

#include "gpu/rows.cuh"

namespace lkv::gpu {

// As division gives them, where that decides a code of 8 bits or fewer. But a division is a branch, which takes a slow
// path for a zero. So this corrects a product with the reciprocal by its remainder, which rounds as well (Markstein).
__device__ __forceinline__ Octet quotients(const Octet& octet, float divisor) {
  const float size = fabsf(divisor);
  const bool is_moderate = size >= 0x1p-60F && size <= 0x1p60F;
  if (!is_moderate) return Octet::of([&](int i) { return octet.value[i] / divisor; });
  const float reciprocal = 1 / size;
  const float saturating = 1024 * size;
  return Octet::of([&](int i) {
    const float dividend = min(fabsf(octet.value[i]), saturating);  // which keeps NaN
    float quotient = dividend * reciprocal;
    quotient = fmaf(fmaf(-quotient, size, dividend), reciprocal, quotient);
    quotient = fmaf(fmaf(-quotient, size, dividend), reciprocal, quotient);
    const uint32_t sign = (bits_as<uint32_t>(octet.value[i]) ^ bits_as<uint32_t>(divisor)) & 0x80000000U;
    return bits_as<float>(bits_as<uint32_t>(quotient) | sign);
  });
}

// to_block_e2m1 of each value, with one branch on the rule for them all.
__device__ __forceinline__ Packet<1> block_e2m1_codes(const Octet& octet, ScaleRule rule, uint8_t scale) {
  const auto codes_by = [&](ScaleRule known) {
    return octet.pack<4>([&](float x, float y) {
      return to_block_e2m1(known, x, scale) | uint32_t{to_block_e2m1(known, y, scale)} << 4;
    });
  };
  if (rule == ScaleRule::kEven || rule == ScaleRule::kCeiling) return codes_by(ScaleRule::kEven);
  if (rule == ScaleRule::kCeilingTiesAway) return codes_by(ScaleRule::kCeilingTiesAway);
  if (rule == ScaleRule::kNearestByReciprocal) return codes_by(ScaleRule::kNearestByReciprocal);
  if (scale == kE4m3Nan) return {};
  return quotients(octet, from_e4m3(scale)).pack<4>([](float x, float y) {
    return to_e2m1(x) | uint32_t{to_e2m1(y)} << 4;
  });
}

// One thread's part in writing a segment of a row.
template <class Wave>
struct OctetWriter {
  Place place;  // a lane past the segment's end only takes part in the shuffles
  uint8_t* codes;
  uint8_t* scales;

  __device__ __forceinline__ void plain(const PlainOctet& source, Scalar source_type, Scalar type) const {
    if (place.count <= 0) return;
    const PlainOctet stored =
        type == source_type ? source : PlainOctet::encode<Wave>(source.decode<Wave>(source_type), type);
    stored.store(codes, place.column, type);
  }

  __device__ __forceinline__ void e4m3(const Octet& scaled) const {
    if (place.count <= 0) return;
    const Packet<2> packet = scaled.pack<8>([](float x, float y) { return Wave::e4m3x2_from_floats(x, y); });
    store_packet(codes + place.column, packet);
  }

  __device__ __forceinline__ void fnuz(const Octet& scaled) const {
    if (place.count <= 0) return;
    const Packet<2> packet = scaled.pack<8>([](float x, float y) { return to_fnuz(x) | uint32_t{to_fnuz(y)} << 8; });
    store_packet(codes + place.column, packet);
  }

  // Returns the block's scale.
  __device__ __forceinline__ float block_e4m3(const Octet& octet, BlockScales blocks) const {
    const uint32_t largest = largest_of<Wave>(octet, blocks.block, [](float x) { return finite_magnitude_bits(x); });
    const float scale = e4m3_block_scale(blocks.rule, largest);
    const float inverse = Wave::rcp(scale);  // exact, for a power of two
    e4m3(Octet::of([&](int i) { return octet.value[i] * inverse; }));
    return scale;
  }

  __device__ __forceinline__ void float_block_e4m3(const Octet& octet, BlockScales blocks) const {
    const float scale = block_e4m3(octet, blocks);
    if (place.count > 0 && opens(blocks)) {
      store_packet(scales + sizeof(float) * blocks.index_of(place.column), bits_as<Packet<1>>(scale));
    }
  }

  __device__ __forceinline__ void e8m0_block_e4m3(const Octet& octet, BlockScales blocks, int32_t latent_width) const {
    const float scale = block_e4m3(octet, blocks);
    if (place.count > 0 && opens(blocks)) scales[blocks.index_of(place.column_in_row(latent_width))] = to_e8m0(scale);
  }

  __device__ __forceinline__ void block_e2m1(const Octet& octet, BlockScales blocks, int32_t latent_width) const {
    const uint32_t largest = largest_of<Wave>(octet, blocks.block, [](float x) { return magnitude_bits(x); });
    const uint8_t scale = e2m1_block_scale(blocks.rule, largest);
    if (place.count <= 0) return;
    store_packet(codes + place.column / 2, block_e2m1_codes(octet, blocks.rule, scale));
    if (opens(blocks)) scales[blocks.index_of(place.column_in_row(latent_width))] = scale;
  }

  [[nodiscard]] __device__ __forceinline__ bool opens(BlockScales blocks) const {
    return place.column % blocks.block == 0;
  }
};

template <class Wave>
__device__ __forceinline__ void append(const AppendCall& call) {
  const AppendJob& job = call.job;
  const RowCoding& coding = call.coding;
  const CacheView& cache = job.cache;
  const Segments segments = coding.segments;
  Wave::pdl_launch_dependents();
  for_each_octet<Wave>(
      job.rows.count, coding.latent_width(cache), coding.rope_width(cache), [&](int64_t row, Place place) {
        const PlainOctet source = load_source<Wave>(job.rows, row, place);
        const int64_t slot = job.slots ? job.slots[row] : row;
        // The shuffle keeps this load beside the other two. Left alone, it would start only once the slot has come.
        float tensor_scale = Wave::shuffle(cache.tensor_scale.get(), 0);
        if (slot < 0 || slot >= cache.slots()) return;
        if (job.must_fit &&
            !tensor_scale_fits(segments.latent.codec, row_peak<Wave>(job.rows, row, kLeastNanBits), tensor_scale)) {
          tensor_scale = NAN;
        }
        const auto [page, offset] = call.by_page_size(slot);
        const OctetWriter<Wave> write{place, place.row_in(cache.latent, cache.rope, page, offset),
                                      cache.scales.row(page, offset)};
        const bool opens_tail = coding.value_tail > 0 && place.rope && place.column == 0;
        if (opens_tail) write.scales[coding.blocks.index_of(coding.latent_width(cache))] = 0;

        const Segment segment = place.segment_in(segments);
        const Octet octet = source.decode<Wave>(job.rows.type);
        switch (segment.coding) {
          case Coding::kPlain:
            return write.plain(source, job.rows.type, scalar_of(segment.codec));
          case Coding::kTensorE4m3:
            return write.e4m3(quotients(octet, tensor_scale));
          case Coding::kFloatBlockE4m3:
            return write.float_block_e4m3(octet, coding.blocks);
          case Coding::kE4m3BlockE2m1:
          case Coding::kE8m0BlockE2m1:
            return write.block_e2m1(octet, coding.blocks, coding.latent_width(cache));
          case Coding::kTensorFnuz:
            if constexpr (kMayMeetFnuz) write.fnuz(quotients(octet, tensor_scale));
            return;
          case Coding::kUnscaledE4m3:
            return write.e4m3(octet);
          case Coding::kE8m0BlockE4m3:
            return write.e8m0_block_e4m3(octet, coding.blocks, coding.latent_width(cache));
        }
      });
}

}  // namespace lkv::gpu
