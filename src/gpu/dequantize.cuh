// Expands a whole cache to floats.
#pragma once

#include "gpu/rows.cuh"

namespace lkv::gpu {

template <class Wave>
__device__ __forceinline__ Octet read_octet(const CacheView& cache, RowCoding coding, int64_t page, int64_t offset,
                                            Place place) {
  const Segment segment = place.segment_in(coding.segments);
  const uint8_t* values = place.row_in(cache.latent, cache.rope, page, offset);
  const uint8_t* scales = cache.scales.row(page, offset);
  const auto scale_byte = [&] {
    return scales[coding.blocks.index_of(place.column_in_row(coding.latent_width(cache)))];
  };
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
      return e4m3(bits_as<float>(load_packet<1>(scales + sizeof(float) * coding.blocks.index_of(place.column))));
    case Coding::kE8m0BlockE2m1: {
      const Packet<1> codes = load_packet<1>(values + place.column / 2);
      const uint8_t scale = scale_byte();
      return Octet::of([&](int i) { return from_mxfp4(code_at(codes, i), scale); });
    }
    case Coding::kTensorFnuz:
      if constexpr (kMayMeetFnuz) {
        const Packet<2> codes = load_packet<2>(values + place.column, place.count);
        const float scale = cache.tensor_scale.get();
        return Octet::of([&](int i) { return from_fp8_fnuz(code_at(codes, i), scale); });
      }
      break;
    case Coding::kUnscaledE4m3:
      return e4m3(1);
    case Coding::kE8m0BlockE4m3:
      return e4m3(from_e8m0(scale_byte()));
    case Coding::kE4m3BlockE2m1: {
      const Packet<1> codes = load_packet<1>(values + place.column / 2);
      const float scale = from_e4m3(scale_byte());
      return Octet::of([&](int i) { return from_e2m1(code_at(codes, i)) * scale; });
    }
  }
  __builtin_unreachable();
}

template <class Wave>
__device__ __forceinline__ void dequantize(const DequantizeJob& job, RowCoding coding) {
  const CacheView& cache = job.cache;
  Wave::pdl_wait();
  for_each_octet<Wave>(cache.slots(), coding.latent_width(cache), coding.rope_width(cache),
                       [&](int64_t slot, Place place) {
                         if (place.count <= 0) return;
                         const int64_t page = slot / cache.page_size;
                         const int64_t offset = slot % cache.page_size;
                         const Octet values = read_octet<Wave>(cache, coding, page, offset, place);
                         const int32_t column = place.column_in_row(coding.latent_width(cache));
                         PlainOctet::encode<Wave>(values, Scalar::kFp32)
                             .store(job.out.row(page, offset), column, Scalar::kFp32, place.count);
                       });
}

}  // namespace lkv::gpu
