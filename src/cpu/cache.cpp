// Writing and reading whole rows of a cache.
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

}  // namespace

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

float fp8_scale(const SourceRows& rows, const RowRoutines& routines) {
  std::mutex mutex;
  uint32_t overall = 0;
  for_row_ranges(rows.count, rows.latent_dim + rows.rope_dim, [&](int64_t begin, int64_t end) {
    uint32_t largest = 0;
    for (int64_t i = begin; i < end; ++i) {
      const SourceRow source = source_row(rows, i);
      largest = larger(largest, routines.largest_finite(rows.type, source.latent, rows.latent_dim));
      largest = larger(largest, routines.largest_finite(rows.type, source.rope, rows.rope_dim));
    }
    const std::scoped_lock lock(mutex);
    overall = larger(overall, largest);
  });
  return fp8_tensor_scale(overall);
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

}  // namespace lkv::cpu
