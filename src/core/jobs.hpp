// Checked descriptions of the calls other than decode.
#pragma once

#include <cstdint>
#include <vector>

#include "core/views.hpp"

namespace lkv {

// Unquantized rows: row i is at (i / page_size, i % page_size) of the planes.
struct SourceRows {
  Plane latent;
  Plane rope;
  int64_t count = 0;
  int32_t page_size = 1;
  int32_t latent_dim = 0;
  int32_t rope_dim = 0;
  Scalar type = Scalar::kBf16;  // never kE4m3
};

struct AppendJob {
  CacheView cache;
  SourceRows rows;
  Indices slots;  // absent: row i goes to slot i. A back end skips slots outside the cache
  // An fp8 row that fails fp8_scale_fits is refused by the core where it checks values, and is otherwise written as
  // NaN.
  bool must_fit = false;
};

struct DequantizeJob {
  CacheView cache;
  Plane out;  // floats, paged as the cache is
};

// The attention of some queries over some tokens.
struct Partial {
  HeadRows out;
  HeadRows lse;
};

struct MergeJob {
  std::vector<Partial> parts;
  Partial result;  // lse.base is null where it is not wanted
  int64_t requests = 1;
  int64_t tokens = 1;
  int64_t heads = 1;
  int32_t width = 0;
  Scalar type = Scalar::kBf16;  // never kE4m3
};

}  // namespace lkv
