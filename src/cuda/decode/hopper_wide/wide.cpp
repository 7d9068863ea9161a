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

// Pages of one token that are in order count as the rows of one page.
struct Paging {
  TensorAxis rows;
  TensorAxis pages;

  Paging(const CacheView& cache, const Plane& plane)
      : rows{cache.page_size > 1 ? cache.page_size : cache.pages, plane.row_stride, kGroupRows},
        pages{cache.page_size > 1 ? cache.pages : 1, plane.page_stride, 1} {}

  [[nodiscard]] bool fits_a_map() const {
    const auto fits = [](const TensorAxis& axis) {
      return axis.size >= axis.box && axis.size <= INT32_MAX && axis.stride > 0 && axis.stride < int64_t{1} << 40;
    };
    return fits(rows) && fits(pages);
  }
};

// 16-bit values arrive as the products take them; codes are yet to be widened.
CUtensorMap map_of(const CacheView& cache, const Plane& plane, int slab_bytes, int slabs) {
  const Paging paging(cache, plane);
  return tensor_map(plane.base, 2,
                    {{slab_bytes / 2, 2, slab_bytes / 2}, paging.rows, {slabs, slab_bytes, slabs}, paging.pages},
                    slab_bytes == 2 * kSlabColumns ? ptx::Swizzle::k128 : ptx::Swizzle::kNone);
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
  const int latent_bytes = latent_slab_bytes(cache.format);
  const int rope_bytes = rope_slab_bytes(cache.format);
  boxes.joined = rope_bytes == latent_bytes && rope.base == cache.latent.base + kRopeSlab * latent_bytes &&
                 rope.page_stride == cache.latent.page_stride && rope.row_stride == cache.latent.row_stride;
  boxes.latent = map_of(cache, cache.latent, latent_bytes, boxes.joined ? kSlabs : kRopeSlab);
  if (!boxes.joined) boxes.rope = map_of(cache, rope, rope_bytes, 1);
  return boxes;
}

}  // namespace lkv::cuda::wide
