// Checked descriptions of the calls.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/problem.hpp"
#include "core/views.hpp"

namespace lkv {

// A second cache is a second sparse Problem with the same queries and outputs. One softmax covers both.
struct DecodeJob {
  Problem problem;
  std::optional<Problem> extra = std::nullopt;
};

// The arrays with a row for each query token have a head_stride of 0.
struct IndexJob {
  Problem problem;  // the keys, the queries, and what each of those sees. It has no outputs
  HeadRows weights;
  HeadRows scores;
  HeadRows chosen;
  HeadRows counts;         // base is null where it is not wanted
  int32_t most_keys = 0;   // that a query token may see: the width of `scores`, or else what the table has room for
  int32_t topk = 0;        // the width of `chosen`
  bool selects = false;    // it writes `chosen` and `counts`, not `scores`
  bool positions = false;  // `chosen` has places in the request, not slots
};

// Unquantized rows, split as the cache's segments are: row i is at (i / page_size, i % page_size) of the planes.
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

struct GatherJob {
  CacheView cache;
  Indices slots;  // a negative one gives zeros. On a GPU, one past the cache gives NaN
  int64_t count = 0;
  uint8_t* out = nullptr;
  int64_t out_stride = 0;       // bytes
  Scalar type = Scalar::kBf16;  // never kE4m3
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
