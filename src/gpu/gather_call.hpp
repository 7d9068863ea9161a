// What the kernel of gather and dequantize is given, and how its waves share the work.
//
// Four lanes take a row, and each of their stores fills whole sectors. A wave's task is one piece of each of its
// rows: a stretch of one segment, so that all its lanes decode alike and have all their loads in flight at once.
#pragma once

#include <cstdint>

#include "core/jobs.hpp"
#include "core/schedule/schedule.hpp"
#include "gpu/row_coding.hpp"

namespace lkv::gpu {

constexpr int kRowLanes = 4;
constexpr int kStepValues = 8 * kRowLanes;  // an octet for each of those
constexpr int kPieceSteps = 4;
constexpr int kPieceValues = kPieceSteps * kStepValues;

struct GatherCall {
  Indices slots;  // absent: row i is slot i, and `out` is paged as the cache is
  int64_t rows;
  int32_t latent_pieces;
  int32_t pieces;  // of a row
  Divider by_pieces;
  SlotDivider by_page_size;
  CacheView cache;
  RowCoding coding;
  Plane out;
  Scalar type;

  explicit GatherCall(const GatherJob& job)
      : GatherCall(job.cache, job.slots, job.count, {job.out, job.out_stride}, job.type) {}
  explicit GatherCall(const DequantizeJob& job)
      : GatherCall(job.cache, {}, job.cache.slots(), job.out, Scalar::kFp32) {}

  [[nodiscard]] int64_t tasks(int wave_lanes) const { return ceil_div<int64_t>(rows, wave_lanes / kRowLanes) * pieces; }

 private:
  GatherCall(const CacheView& from, Indices listed, int64_t count, Plane to, Scalar out_type)
      : slots(listed),
        rows(count),
        by_page_size(from.page_size),
        cache(from),
        coding(RowCoding::of(format_row(from.format))),
        out(to),
        type(out_type) {
    latent_pieces = ceil_div(coding.latent_width(cache), kPieceValues);
    pieces = latent_pieces + ceil_div(coding.rope_width(cache), kPieceValues);
    by_pieces = Divider(pieces);
  }
};

}  // namespace lkv::gpu
