#include "cuda/decode/tensor_maps.hpp"

#include "cuda/tensor_map.hpp"

namespace lkv::cuda {
namespace {

// The row and page axes of a tensor map. With pages of one token, TMA is used only if they lie in order. The row axis
// then has the page stride too, so that a box can start at any page and covers the seven that follow.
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

// A box is `bytes` of each of a group's rows, and lands as one atom for each 128-byte line. TMA pads a part that is
// shorter than a line with zeros.
CUtensorMap map_of(const CacheView& cache, const Plane& plane, int bytes) {
  const Paging paging(cache, plane);
  const TensorAxis line{min(bytes, kLineBytes) / 2, 2, kLineBytes / 2};
  const int lines = ceil_div(bytes, kLineBytes);
  return tensor_map(plane.base, 2, {line, paging.rows, {lines, kLineBytes, lines}, paging.pages}, ptx::Swizzle::k128);
}

}  // namespace

TensorMaps tensor_maps_of(const Problem& problem) {
  const CacheView& cache = problem.cache;
  // Without a rope part, the wide kernel zeroes the rope slab by loading a box from outside the tensor, so it still
  // needs a valid map, of any plane.
  const Plane& rope = cache.rope_dim > 0 ? cache.rope : cache.latent;
  const bool whole_groups = cache.page_size > 1 ? cache.page_size % kGroupRows == 0 : !problem.map.table;
  TensorMaps tensor_maps{};
  tensor_maps.usable =
      !problem.sparse && whole_groups && Paging(cache, cache.latent).fits_a_map() && Paging(cache, rope).fits_a_map();
  if (!tensor_maps.usable) return tensor_maps;
  const FormatRow& format = format_row(cache.format);
  const auto latent_bytes = static_cast<int>(format.latent.code_bytes(cache.latent_dim));
  const auto rope_bytes = static_cast<int>(format.rope.code_bytes(cache.rope_dim > 0 ? cache.rope_dim : 64));
  tensor_maps.joined = !format.is_quantized() && rope_bytes == kLineBytes && rope.follows(cache.latent, latent_bytes);
  tensor_maps.latent = map_of(cache, cache.latent, tensor_maps.joined ? latent_bytes + rope_bytes : latent_bytes);
  if (!tensor_maps.joined) tensor_maps.rope = map_of(cache, rope, rope_bytes);
  return tensor_maps;
}

}  // namespace lkv::cuda
