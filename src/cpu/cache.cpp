// Writing and reading whole rows of a cache.
#include <algorithm>
#include <mutex>

#include "cpu/operations.hpp"
#include "cpu/threads.hpp"

namespace lkv::cpu {
namespace {

struct SourceRow {
  const uint8_t* latent;
  const uint8_t* rope;
};

SourceRow source_row(const SourceRows& rows, int64_t index) {
  const int64_t page = index / rows.page_size;
  const int64_t offset = index % rows.page_size;
  return {rows.latent.row(page, offset), rows.rope_dim > 0 ? rows.rope.row(page, offset) : nullptr};
}

uint32_t row_peak(const SourceRows& rows, int64_t index, const RowRoutines& routines, uint32_t limit) {
  const SourceRow source = source_row(rows, index);
  return max(routines.largest_finite(rows.type, source.latent, rows.latent_dim, limit),
             routines.largest_finite(rows.type, source.rope, rows.rope_dim, limit));
}

}  // namespace

std::optional<UnfitRow> first_unfit_row(const AppendJob& job) {
  const RowRoutines& routines = chosen_set().routines->rows;
  const Codec codec = format_row(job.cache.format).latent.codec;
  std::mutex mutex;
  std::optional<UnfitRow> first;
  for_row_ranges(job.rows.count, job.rows.latent_dim + job.rows.rope_dim, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      if (job.slots && job.slots[i] < 0) continue;
      const uint32_t peak = row_peak(job.rows, i, routines, kLeastNanBits);
      if (tensor_scale_fits(codec, peak, job.cache.tensor_scale.get())) continue;
      const std::scoped_lock lock(mutex);
      if (!first || i < first->index) first = {i, bits_as<float>(peak)};
      return;
    }
  });
  return first;
}

void append(const AppendJob& job, const RowRoutines& routines) {
  const CacheView& cache = job.cache;
  for_row_ranges(job.rows.count, cache.latent_dim + cache.rope_dim, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t slot = job.slots ? job.slots[i] : i;
      if (slot < 0 || slot >= cache.slots()) continue;
      const SourceRow source = source_row(job.rows, i);
      const CacheRow target = row_at(cache, slot / cache.page_size, slot % cache.page_size);
      routines.write(cache, target, job.rows.type, source.latent, source.rope);
    }
  });
}

float fp8_scale(const SourceRows& rows, Codec codec, const RowRoutines& routines) {
  std::mutex mutex;
  uint32_t highest_peak = 0;
  uint32_t lowest_peak = kInfinityBits;
  for_row_ranges(rows.count, rows.latent_dim + rows.rope_dim, [&](int64_t begin, int64_t end) {
    uint32_t highest = 0;
    uint32_t lowest = kInfinityBits;
    for (int64_t i = begin; i < end; ++i) {
      const uint32_t peak = row_peak(rows, i, routines, kInfinityBits);
      highest = max(highest, peak);
      if (peak != 0) lowest = min(lowest, peak);
    }
    const std::scoped_lock lock(mutex);
    highest_peak = max(highest_peak, highest);
    lowest_peak = min(lowest_peak, lowest);
  });
  return tensor_scale_for(codec, highest_peak, lowest_peak);
}

void dequantize(const DequantizeJob& job, const RowRoutines& routines) {
  const CacheView& cache = job.cache;
  for_row_ranges(cache.slots(), cache.latent_dim + cache.rope_dim, [&](int64_t begin, int64_t end) {
    for (int64_t slot = begin; slot < end; ++slot) {
      const int64_t page = slot / cache.page_size;
      const int64_t offset = slot % cache.page_size;
      routines.read(cache, row_at(cache, page, offset), reinterpret_cast<float*>(job.out.row(page, offset)));
    }
  });
}

void gather(const GatherJob& job, const RowRoutines& routines) {
  const CacheView& cache = job.cache;
  const int64_t width = cache.latent_dim + cache.rope_dim;
  for_row_ranges(job.count, width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t slot = job.slots[i];
      uint8_t* out = job.out + i * job.out_stride;
      if (slot < 0) {
        std::fill_n(out, width * bytes_of(job.type), 0);
      } else {
        routines.read_as(cache, row_at(cache, slot / cache.page_size, slot % cache.page_size), job.type, out);
      }
    }
  });
}

}  // namespace lkv::cpu
