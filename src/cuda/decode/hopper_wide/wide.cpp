#include "cuda/decode/hopper_wide/wide.hpp"

#include "cuda/tensor_map.hpp"

namespace lkv::cuda::wide {
namespace {

// The bytes of one row of a slab, as stored.
int latent_slab_bytes(Format format) {
  if (format == Format::kMxfp4 || format == Format::kMxfp4Rope16) return kSlabColumns / 2;
  return format == Format::kFp8 || format == Format::kFp8DsMla ? kSlabColumns : 2 * kSlabColumns;
}
int rope_slab_bytes(Format format) {
  return format == Format::kMxfp4 || format == Format::kFp8 ? latent_slab_bytes(format) : 2 * kSlabColumns;
}

// Pages of one token are boxed only if they lie in order. Each then opens a group of rows, which overlaps the next.
struct Paging {
  TensorAxis rows;
  TensorAxis pages;

  Paging(const CacheView& cache, const Plane& plane)
      : rows{cache.page_size > 1 ? TensorAxis{cache.page_size, plane.row_stride, kGroupRows}
                                 : TensorAxis{kGroupRows, plane.page_stride, kGroupRows}},
        pages{cache.pages, plane.page_stride, 1} {}

  [[nodiscard]] bool fits_a_map() const {
    const auto fits = [](const TensorAxis& axis) {
      return axis.size >= axis.box && axis.size <= INT32_MAX && axis.stride > 0 && axis.stride < int64_t{1} << 40;
    };
    return fits(rows) && fits(pages);
  }
};

// A part that is shorter than a line arrives with zeros behind it.
CUtensorMap map_of(const CacheView& cache, const Plane& plane, int bytes) {
  const Paging paging(cache, plane);
  const TensorAxis line{smaller(bytes, kLineBytes) / 2, 2, kLineBytes / 2};
  const int lines = ceil_div(bytes, kLineBytes);
  return tensor_map(plane.base, 2, {line, paging.rows, {lines, kLineBytes, lines}, paging.pages}, ptx::Swizzle::k128);
}

}  // namespace

const char* obstacle(const Problem& problem) {
  if (problem.cache.latent_dim != kLatent) return "it takes only 512 latent values";
  if (problem.cache.format == Format::kBf16 || problem.cache.format == Format::kFp16) {
    return problem.q_type == Scalar::kE4m3 ? "it widens an fp8 query only beside a quantized cache" : nullptr;
  }
  return problem.q_type == Scalar::kFp16 ? "it widens a quantized cache to bf16, which can't hold an fp16 query"
                                         : nullptr;
}

Boxes boxes_of(const Problem& problem) {
  const CacheView& cache = problem.cache;
  // Without a rope part, a box from outside the tensor fills its slab with zeros.
  const Plane& rope = cache.rope_dim > 0 ? cache.rope : cache.latent;
  const bool whole_groups = cache.page_size > 1 ? cache.page_size % kGroupRows == 0 : !problem.map.table;
  Boxes boxes{};
  boxes.usable =
      !problem.sparse && whole_groups && Paging(cache, cache.latent).fits_a_map() && Paging(cache, rope).fits_a_map();
  if (!boxes.usable) return boxes;
  const int latent_bytes = kRopeSlab * latent_slab_bytes(cache.format);
  const int rope_bytes = rope_slab_bytes(cache.format);
  boxes.joined = latent_slab_bytes(cache.format) == kLineBytes && rope.base == cache.latent.base + latent_bytes &&
                 rope.page_stride == cache.latent.page_stride && rope.row_stride == cache.latent.row_stride;
  boxes.latent = map_of(cache, cache.latent, boxes.joined ? latent_bytes + rope_bytes : latent_bytes);
  if (!boxes.joined) boxes.rope = map_of(cache, rope, rope_bytes);
  return boxes;
}

}  // namespace lkv::cuda::wide
