// The layouts of the narrow kernel's shared-memory tiles. layout.cuh has their storage. Where that is an array of the
// right shape, the kernel indexes the array, and a layout here only describes a thread's place in it.
#pragma once

#include "cuda/decode/hopper_narrow/layout.cuh"
#include "cuda/decode/tile.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace lkv::cuda::narrow {

// A thread's own place in any tile of one layout, kept in a register. It does what SharedTile::from().pinned() does,
// for a tile that is in another stage or handoff on each turn of the main loop.
template <class Layout>
class PinnedPlace {
 public:
  PinnedPlace() = default;

  template <class... Coordinates>
  __device__ static PinnedPlace of(Layout layout, Coordinates... place) {
    return PinnedPlace(pinned(layout.offset(place...)));
  }

  // The address of the thread's place in `tile`.
  [[nodiscard]] __device__ uint32_t in(const SharedTile<Layout>& tile) const { return tile.at() + offset_; }

  // The same, counted from an element of the array that holds the tile.
  [[nodiscard]] __device__ uint32_t after(const void* element) const { return ptx::shared_address(element) + offset_; }

 private:
  __device__ explicit PinnedPlace(uint32_t offset) : offset_(offset) {}

  uint32_t offset_ = 0;
};

// ---- The ring of cache rows

// The address of the i-th row after the even row at `first`, in either part of the ring. The two rows of a pair lie
// back to back, and any padding follows the pair.
__device__ __forceinline__ uint32_t row_after(uint32_t first, int i, int stride, int row_bytes) {
  return first + (i & ~1) * stride + i % 2 * row_bytes;
}

// A row whose number is known to be even, which makes its offset one multiplication.
struct EvenRow {
  int row;
};

// (row, byte) of the ring's latent parts.
struct LatentRows {
  const RowCopy* copy;

  [[nodiscard]] __device__ uint32_t offset(int row, int byte = 0) const { return copy->latent_offset(row) + byte; }
  __device__ static constexpr uint32_t offset() { return 0; }
  [[nodiscard]] __device__ uint32_t offset(EvenRow even) const { return even.row * copy->latent_stride; }
};

// (row, byte) of the ring's rope parts.
struct RopeRows {
  const RowCopy* copy;

  [[nodiscard]] __device__ uint32_t offset(int row, int byte = 0) const { return row * copy->rope_stride + byte; }
};

template <class Shared>
__device__ __forceinline__ SharedTile<LatentRows> latent_rows(const Shared& shared, const RowCopy& copy) {
  return SharedTile<LatentRows>(shared.rows, {&copy});
}

template <class Shared>
__device__ __forceinline__ SharedTile<RopeRows> rope_rows(const Shared& shared, const RowCopy& copy) {
  return SharedTile<RopeRows>(ptx::shared_address(shared.rows) + copy.rope_offset, {&copy});
}

// (row, line, 16-byte chunk) of a ring of swizzled rows, whose last line is the rope part. A view can start at any
// group.
template <class T>
struct SwizzledRows {
  static constexpr int kLines = T::kRowBytes / kLineBytes;

  __device__ static constexpr uint32_t offset() { return 0; }
  __device__ static constexpr uint32_t offset(int first_of_group) { return first_of_group * T::kRowBytes; }
  __device__ static constexpr uint32_t offset(uint32_t row, int line, uint32_t chunk) {
    return row / kGroupRows * kLines * kAtomBytes + line * kAtomBytes + row % kGroupRows * kLineBytes +
           16 * (chunk ^ row % kGroupRows);
  }

  // From a lane's address for an ldmatrix of 16 rows and a line's first 16 columns, that for any later 16.
  __device__ static uint32_t at_step(uint32_t first, int step) {
    return (first ^ step % 4 * 32) + step / 4 * kAtomBytes;
  }
};

// (vector) of the codes that one lane of a score warp loads from one row. A quad's lanes take 16 bytes each in turn.
struct LaneCodes {
  __device__ static constexpr int first_byte(int quad_lane) { return 16 * quad_lane; }
  __device__ static constexpr uint32_t offset(int vector) { return 64 * vector; }
};

// A row with float block scales has its e4m3 codes, and then a scale for each block. These find either in the row that
// a lane's codes lie in.
using BlockCodes = Strided<kDsBlock, 1>;  // (block, byte)
using BlockScales = Strided<4>;           // (block)

__device__ __forceinline__ SharedTile<BlockCodes> block_codes(SharedTile<LaneCodes> codes) {
  return SharedTile<BlockCodes>(codes.at(0) - LaneCodes::first_byte(quad_lane()));
}

template <int Latent>
__device__ __forceinline__ SharedTile<BlockScales> block_scales(SharedTile<LaneCodes> codes) {
  return SharedTile<BlockScales>(block_codes(codes).at(Latent / kDsBlock, 0));
}

// By a whole warp. Both addresses are multiples of 16.
__device__ __forceinline__ void zero_range(uint32_t begin, uint32_t end) {
#pragma unroll 4
  for (uint32_t at = begin + 16 * lane_index(); at < end; at += 16 * 32) ptx::store_shared(at, uint4{});
}

// ---- The query

// (slab, row, byte). A slab is 64 columns of every query row, in the 128-byte swizzle that wgmma reads.
template <class T>
struct QuerySlabs {
  __device__ static constexpr uint32_t offset(int slab, int row = 0, int byte = 0) {
    return slab * T::kSlabBytes + row * 128 + (byte ^ (row % 8 * 16));
  }

  __device__ static ptx::Descriptor descriptor(const typename T::Shared& shared) {
    return ptx::descriptor(ptx::shared_address(shared.query), 16, 1024, ptx::Swizzle::k128);
  }

  // From the descriptor of the first 16 columns, that of the 16 which wgmma number `step` takes.
  __device__ static ptx::Descriptor at_step(ptx::Descriptor first, int step) {
    return first + offset(step / 4, 0, step % 4 * 32);
  }
};

// ---- A stage's metadata, with e8m0 scales

using BlockDrops = Strided<1>;    // (block) of one token's drops
using Drops = Strided<16, 1>;     // (token, block)
using RopeDrops = Strided<2, 1>;  // (token, block)

// ---- A handoff

using FragmentRows = Strided<16>;  // (lane): the matrix row whose address that lane gives to ldmatrix

// (vector of codes, matrix, slot) of e2m1 codes expanded to e5m2 bytes. The matrix is 2 * (half of each octet) + (which
// of the score thread's two tokens).
struct ExpandedBytes {
  // Where a score thread leaves its 16 bytes. The XOR avoids bank conflicts both for the store, which serves two quads
  // together, and for ldmatrix, which reads the same lane of eight quads together.
  __device__ static constexpr int slot(int warp, int quad = 0, int quad_lane = 0) {
    return 32 * warp + 8 * quad_lane + (quad ^ 2 * quad_lane);
  }

  __device__ static constexpr uint32_t offset(int vector, int matrix, int slot_number) {
    return 16 * ((vector * 4 + matrix) * kGroupThreads + slot_number);
  }
};

// ---- Arrays with an entry for each query row

// Rows r and r + 8 lie side by side, so that a thread of either product finds its own rows in one vector.
__device__ constexpr int place_of_row(int row) { return (row & 16) | (row & 7) << 1 | (row >> 3 & 1); }

// Where a score thread's row r lies.
__device__ constexpr int place_of_score_row(int r, int quad_lane) { return r / 4 * 16 + 4 * quad_lane + r % 4; }

// (lane of the quad) in the words of 16 rows: four of a score thread's rows.
using RowVectors = Strided<16>;

template <class Value, int Count>
__device__ __forceinline__ void load_rows(Value (&mine)[Count], const Value* all) {
#pragma unroll
  for (int first = 0; first < Count; first += 4) {
    uint32_t words[4];
    load_words(words, SharedTile<RowVectors>(&all[place_of_score_row(first, 0)]).at(quad_lane()));
#pragma unroll
    for (int i = 0; i < 4; ++i) mine[first + i] = bits_as<Value>(words[i]);
  }
}

template <int Count>
__device__ __forceinline__ void store_rows(float* all, const float (&mine)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; i += 4) {
    const SharedTile<RowVectors> vectors(&all[place_of_score_row(i, 0)]);
    vectors.store(float4{mine[i], mine[i + 1], mine[i + 2], mine[i + 3]}, quad_lane());
  }
}

// One row's entry in any such array. One register serves entries of every size.
class PinnedRow {
 public:
  PinnedRow() = default;
  __device__ explicit PinnedRow(int row) : word_offset_(pinned(4 * place_of_row(row))) {}

  template <class Value, class Entry>
  [[nodiscard]] __device__ Value load(const Entry* all) const {
    static_assert(sizeof(Value) == sizeof(Entry) && sizeof(Entry) % 4 == 0, "an entry is loaded whole, as words");
    return ptx::load_shared<Value>(ptx::shared_address(all) + uint32_t{sizeof(Entry) / 4} * word_offset_);
  }

 private:
  uint32_t word_offset_ = 0;
};

}  // namespace lkv::cuda::narrow
