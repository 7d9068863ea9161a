// Expands the rows of some slots.
#pragma once

#include <cmath>

#include "gpu/dequantize.cuh"

namespace lkv::gpu {

template <class Wave>
__device__ __forceinline__ void gather(const GatherJob& job, RowCoding coding) {
  const CacheView& cache = job.cache;
  Wave::pdl_wait();
  for_each_octet<Wave>(job.count, coding.latent_width(cache), coding.rope_width(cache), [&](int64_t row, Place place) {
    if (place.count <= 0) return;
    const int64_t slot = job.slots[row];
    Octet values = Octet::of([&](int /*i*/) { return slot < 0 ? 0 : NAN; });
    if (slot >= 0 && slot < cache.slots()) {
      values = read_octet<Wave>(cache, coding, slot / cache.page_size, slot % cache.page_size, place);
    }
    PlainOctet::encode<Wave>(values, job.type)
        .store(job.out + row * job.out_stride, place.column_in_row(coding.latent_width(cache)), job.type, place.count);
  });
}

}  // namespace lkv::gpu
