// Expands a whole cache to floats.
#pragma once

#include "gpu/rows.cuh"

namespace lkv::gpu {

template <class Wave>
__device__ __forceinline__ Octet read_octet(const CacheView& cache, Segment segment, int64_t page, int64_t offset,
                                            Place place) {
  const uint8_t* values = place.row_in(cache.latent, cache.rope, page, offset);
  const uint8_t* scales = cache.scales.row(page, offset);
  const auto e4m3 = [&](float scale) {
    const Packet<2> codes = load_packet<2>(values + place.column, place.count);
    return Octet::of([&](int i) { return from_fp8(code_at(codes, i), scale); });
  };
  switch (segment.coding) {
    case Coding::kPlain: {
      const Scalar type = scalar_of(segment.codec);
      return PlainOctet::load(values, place.column, type, place.count).decode<Wave>(type);
    }
    case Coding::kTensorE4m3:
      return e4m3(cache.tensor_scale.get());
    case Coding::kFloatBlockE4m3:
      return e4m3(bits_as<float>(load_packet<1>(scales + sizeof(float) * (place.column / kDsBlock))));
    case Coding::kE8m0BlockE2m1: {
      const Packet<1> codes = load_packet<1>(values + place.column / 2);
      const uint8_t scale = scales[place.mx_block(cache.latent_dim)];
      return Octet::of([&](int i) { return from_mxfp4(code_at(codes, i), scale); });
    }
    case Coding::kTensorFnuz:
      if constexpr (kMayMeetFnuz) {
        const Packet<2> codes = load_packet<2>(values + place.column, place.count);
        const float scale = cache.tensor_scale.get();
        return Octet::of([&](int i) { return from_fp8_fnuz(code_at(codes, i), scale); });
      }
  }
  __builtin_unreachable();
}

template <class Wave>
__device__ __forceinline__ void dequantize(const DequantizeJob& job, Segments segments) {
  const CacheView& cache = job.cache;
  Wave::pdl_wait();
  for_each_octet<Wave>(cache.slots(), cache.latent_dim, cache.rope_dim, [&](int64_t slot, Place place) {
    if (place.count <= 0) return;
    const int64_t page = slot / cache.page_size;
    const int64_t offset = slot % cache.page_size;
    const Octet values = read_octet<Wave>(cache, place.segment_in(segments), page, offset, place);
    const int32_t column = (place.rope ? cache.latent_dim : 0) + place.column;
    PlainOctet::encode<Wave>(values, Scalar::kFp32)
        .store(job.out.row(page, offset), column, Scalar::kFp32, place.count);
  });
}

}  // namespace lkv::gpu
