// Tensor maps: the driver's rules for making one, and the copies that use it.
#include <algorithm>
#include <cstring>

#include "state.hpp"

namespace lkv::emulator {
namespace {

constexpr int kMaxRank = 5;
constexpr uint32_t kMagic = 0x544d4150;

// What a CUtensorMap holds here. Along the innermost axis, sizes count bytes.
struct Map {
  uint32_t magic;
  uint8_t rank;
  uint8_t element_bytes;
  ptx::Swizzle swizzle;
  const uint8_t* base;
  int64_t sizes[kMaxRank];
  int64_t strides[kMaxRank];
  int32_t box[kMaxRank];
};
static_assert(sizeof(Map) <= sizeof(CUtensorMap));

// The row of the tensor that is row `row` of the box, or null if that lies outside.
const uint8_t* source_row(const Map& map, const int32_t* corner, int row) {
  const uint8_t* from = map.base;
  for (int axis = 1; axis < map.rank; ++axis) {
    const int64_t index = int64_t{corner[axis]} + row % map.box[axis];
    if (index < 0 || index >= map.sizes[axis]) return nullptr;
    from += index * map.strides[axis];
    row /= map.box[axis];
  }
  return from;
}

}  // namespace

void tma_tensor_copy(uint32_t to, const CUtensorMap* opaque, const int32_t* corner, int rank, uint32_t barrier,
                     Site at) {
  require_capability(90, at);
  check_global(opaque, 64, at);
  Map map;
  std::memcpy(&map, opaque, sizeof(map));
  if (map.magic != kMagic || map.rank != rank) fault(at, text("this is not a tensor map of rank ", rank));
  if (map.swizzle != ptx::Swizzle::kNone && map.box[0] != static_cast<int32_t>(ptx::row_bytes(map.swizzle))) {
    fault(at, "a box that is narrower than its swizzle is not emulated");
  }
  const int64_t first = int64_t{corner[0]} * map.element_bytes;
  if (first % 16 != 0) fault(at, text("a box starts at byte ", first, " of its row, not at a multiple of 16"));
  shared_at(to, 16, 128, at);

  Mbarrier& state = mbarrier_at(barrier, at);
  int rows = 1;
  for (int axis = 1; axis < rank; ++axis) rows *= map.box[axis];
  for (int row = 0; row < rows; ++row) {
    const uint8_t* from = source_row(map, corner, row);
    for (int64_t byte = first; byte < first + map.box[0]; byte += 16, to += 16) {
      uint8_t piece[16] = {};
      if (from != nullptr && byte >= 0 && byte < map.sizes[0]) {
        std::memcpy(piece, from + byte, std::min<int64_t>(16, map.sizes[0] - byte));
      }
      send(state, ptx::swizzled(to, map.swizzle), piece, at);
    }
  }
}

}  // namespace lkv::emulator

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* base,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave /*interleave*/,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion /*promotion*/,
                                CUtensorMapFloatOOBfill /*fill*/) {
  using lkv::ptx::Swizzle;
  constexpr uint8_t kElementBytes[] = {1, 2, 4, 4, 8};
  constexpr Swizzle kSwizzles[] = {Swizzle::kNone, Swizzle::k32, Swizzle::k64, Swizzle::k128};
  constexpr int64_t kLargestBox = 228 << 10;
  if (rank < 1 || rank > lkv::emulator::kMaxRank) return CUDA_ERROR_INVALID_VALUE;

  lkv::emulator::Map made{lkv::emulator::kMagic,
                          static_cast<uint8_t>(rank),
                          kElementBytes[type],
                          kSwizzles[swizzle],
                          static_cast<const uint8_t*>(base),
                          {},
                          {},
                          {}};
  bool good = reinterpret_cast<uintptr_t>(map) % 64 == 0 && reinterpret_cast<uintptr_t>(base) % 16 == 0;
  int64_t box_bytes = 1;
  for (uint32_t axis = 0; axis < rank; ++axis) {
    good &=
        sizes[axis] >= 1 && sizes[axis] <= uint64_t{1} << 32 && box[axis] >= 1 && box[axis] <= 256 && steps[axis] == 1;
    good &= axis == 0 || (strides[axis - 1] % 16 == 0 && strides[axis - 1] < uint64_t{1} << 40);
    const uint32_t unit = axis == 0 ? made.element_bytes : 1;
    made.sizes[axis] = static_cast<int64_t>(sizes[axis] * unit);
    made.strides[axis] = axis == 0 ? 1 : static_cast<int64_t>(strides[axis - 1]);
    made.box[axis] = static_cast<int32_t>(box[axis] * unit);
    box_bytes *= good ? made.box[axis] : 0;
  }
  good &= made.box[0] % 16 == 0 && box_bytes <= kLargestBox;
  good &= made.swizzle == Swizzle::kNone || made.box[0] <= static_cast<int32_t>(lkv::ptx::row_bytes(made.swizzle));
  if (!good) return CUDA_ERROR_INVALID_VALUE;
  std::memcpy(map, &made, sizeof(made));
  return CUDA_SUCCESS;
}
