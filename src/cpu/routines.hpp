// What an instruction set provides. Everything outside isa/ and kernels/ is compiled for the plainest CPU, and reaches
// vector code through these tables.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/format/codec.hpp"
#include "core/jobs.hpp"
#include "core/schedule/softmax_state.hpp"

namespace lkv::cpu {

constexpr int kCacheLine = 64;
constexpr int kLineFloats = kCacheLine / sizeof(float);
constexpr int kBlock = kMxBlock;  // every width is a multiple of it, and rows are converted a block at a time
constexpr int kGroup = 16;        // query rows that go through the micro-kernels together

// Query rows of one request that share a pass over its tokens. Row r is head r % heads of query token r / heads.
struct RowTile {
  int32_t request = 0;
  int32_t first_row = 0;
  int32_t rows = 0;
  int32_t start = 0;  // the first token that any of the rows attends
  int32_t reach = 0;  // tokens from there to the last that any does; where sparse, the lengths of both lists
  QuerySpan queries;
  TokenSpan tokens;
  TokenSpan extra_tokens;  // its list in a second cache

  [[nodiscard]] LKV_SHARED uint8_t* row_in(const HeadRows& array, int32_t row, int32_t heads) const {
    return array.row(request, queries.first_token + (first_row + row) / heads, (first_row + row) % heads);
  }
};

// Unnormalized attention of a row tile's rows, which are padded to whole groups.
struct Sums {
  float* values = nullptr;
  int64_t stride = 0;  // floats from one row to the next
  SoftmaxState* states = nullptr;

  [[nodiscard]] LKV_SHARED float* row(int64_t index) const { return values + index * stride; }
};

// A row tile's rows over tokens [begin, end) of one cache.
struct Task {
  const Problem* problem = nullptr;
  const RowTile* row_tile = nullptr;
  int64_t first_entry = 0;
  int32_t begin = 0;
  int32_t end = 0;
  uint8_t* scratch = nullptr;
  Sums sums;
};

// Query tokens of one request that share a pass over its index keys.
struct QueryTile {
  static constexpr int kMaxTokens = 16;

  int32_t request = 0;
  int32_t first_token = 0;  // in the numbering that HeadRows takes
  int32_t tokens = 0;
  int32_t reach = 0;  // the most keys that any of them sees
  int32_t seen[kMaxTokens] = {};
  int64_t first_entry = 0;
  uint8_t* scores = nullptr;  // the first token's row
  int64_t stride = 0;         // bytes from one row to the next

  [[nodiscard]] LKV_SHARED float* scores_of(int token) const {
    return reinterpret_cast<float*>(scores + token * stride);
  }
};

// A query tile's tokens over keys [begin, end).
struct KeyTask {
  const QueryTile* queries = nullptr;
  int32_t begin = 0;
  int32_t end = 0;
};

struct DecodeKernel {
  const char* name;
  int32_t max_rows;  // of a row tile
  size_t (*scratch_bytes)(const CacheView& cache, int32_t rows);
  void (*attend)(const Task& task);
};

struct IndexKernel {
  size_t (*scratch_bytes)(const IndexJob& job, int32_t tokens);
  void (*score)(const IndexJob& job, KeyTask task, uint8_t* scratch);
};

// Where one token's parts lie.
struct CacheRow {
  uint8_t* latent;
  uint8_t* rope;
  uint8_t* scales;
};

LKV_SHARED CacheRow row_at(const CacheView& cache, int64_t page, int64_t offset) {
  return {cache.latent.row(page, offset), cache.rope.base != nullptr ? cache.rope.row(page, offset) : nullptr,
          cache.scales.base != nullptr ? cache.scales.row(page, offset) : nullptr};
}

struct RowRoutines {
  void (*read)(const CacheView& cache, CacheRow row, float* values);
  void (*read_as)(const CacheView& cache, CacheRow row, Scalar type, uint8_t* out);
  void (*write)(const CacheView& cache, CacheRow row, Scalar type, const uint8_t* latent, const uint8_t* rope);
  // The largest finite_magnitude_bits(value, limit).
  uint32_t (*largest_finite)(Scalar type, const uint8_t* values, int64_t count, uint32_t limit);
  void (*add_scaled)(Scalar type, const uint8_t* values, int64_t count, float factor, float* sums);
  void (*store_scaled)(const float* values, int64_t count, float factor, Scalar type, uint8_t* out);
};

struct Routines {
  DecodeKernel floats;  // takes any call with a query of 8 or 16 bits
  DecodeKernel exact;   // takes any call
  IndexKernel index;
  RowRoutines rows;
};

// Each is defined in the file of its name in isa/, where the build has that set.
extern constinit const Routines kPortableRoutines;
extern constinit const Routines kNeonRoutines;
extern constinit const Routines kAvx2Routines;
extern constinit const Routines kAvx512Routines;

// These take calls whose query and cache values are all exact in bf16.
extern constinit const DecodeKernel kAvx512Bf16Kernel;
extern constinit const DecodeKernel kAmxKernel;

// Index keys and queries are always exact in bf16.
extern constinit const IndexKernel kAvx512Bf16Indexer;
extern constinit const IndexKernel kAmxIndexer;

}  // namespace lkv::cpu
