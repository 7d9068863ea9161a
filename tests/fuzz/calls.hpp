// What the fuzzers share: valid calls drawn from the input, with each tensor in a heap block of exactly its size.
#pragma once

#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <vector>

#include "latentkv/latentkv.h"

namespace fuzz {

using Input = FuzzedDataProvider;
using Bytes = std::vector<uint8_t>;

inline void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "broken: %s\nlast error: %s\n", what, lkv_last_error());
  std::abort();
}

inline int64_t draw(Input& input, int64_t least, int64_t most) { return input.ConsumeIntegralInRange(least, most); }

// Near zero, near a power of two, or anything.
inline int64_t draw_number(Input& input) {
  const int64_t kind = draw(input, 0, 3);
  if (kind < 2) return draw(input, -2, 40);
  if (kind == 3) return input.ConsumeIntegral<int64_t>();
  const uint64_t power = uint64_t{1} << draw(input, 0, 63);
  return static_cast<int64_t>(power + draw(input, -2, 2));
}

inline int64_t element_bytes(lkv_dtype dtype) {
  if (dtype == LKV_INT64) return 8;
  if (dtype == LKV_INT32 || dtype == LKV_FLOAT32) return 4;
  return dtype == LKV_BFLOAT16 || dtype == LKV_FLOAT16 ? 2 : 1;
}

inline int64_t count_of(const lkv_tensor& tensor) {
  int64_t count = 1;
  for (int axis = 0; axis < tensor.ndim; ++axis) count *= tensor.shape[axis];
  return count;
}

inline int64_t index_at(const lkv_tensor& tensor, int64_t i) {
  return tensor.dtype == LKV_INT64 ? static_cast<int64_t*>(tensor.data)[i] : static_cast<int32_t*>(tensor.data)[i];
}

inline void set_index(const lkv_tensor& tensor, int64_t i, int64_t value) {
  // The machine is little-endian, so an int32 takes the low half.
  const int64_t size = element_bytes(tensor.dtype);
  std::memcpy(static_cast<uint8_t*>(tensor.data) + i * size, &value, size);
}

class Memory {
 public:
  uint8_t* allocate(size_t bytes, uint8_t fill = 0) { return blocks_.emplace_back(bytes, fill).data(); }

  lkv_tensor tensor(lkv_dtype dtype, const std::vector<int64_t>& shape, uint8_t fill = 0) {
    lkv_tensor tensor{};
    tensor.dtype = dtype;
    tensor.ndim = static_cast<int32_t>(shape.size());
    int64_t count = 1;
    for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
      tensor.shape[axis] = shape[axis];
      tensor.strides[axis] = count;
      count *= shape[axis];
    }
    tensor.data = allocate(count * element_bytes(dtype), fill);
    return tensor;
  }

  // Element i is value(i).
  template <class Value>
  lkv_tensor indices(Input& input, const std::vector<int64_t>& shape, const Value& value) {
    const lkv_tensor result = tensor(input.ConsumeBool() ? LKV_INT64 : LKV_INT32, shape);
    for (int64_t i = 0; i < count_of(result); ++i) set_index(result, i, value(i));
    return result;
  }

  std::deque<Bytes>& blocks() { return blocks_; }

 private:
  std::deque<Bytes> blocks_;
};

// A cache whose every byte is 0x3C, a modest number in each format.
struct CacheCall {
  static constexpr uint8_t kFill = 0x3C;

  CacheCall(Input& input, Memory& memory) : pages(draw(input, 1, 5)), page_size(draw(input, 1, 20)) {
    cache.struct_size = sizeof cache;
    cache.format = static_cast<lkv_format>(draw(input, LKV_FORMAT_BF16, lkv_format_count()));
    lkv_format_info own{};
    own.struct_size = sizeof own;
    require(lkv_format_describe(cache.format, 0, 0, &own) == LKV_OK, "every format describes itself");
    holds_keys = own.holds_index_keys != 0;
    latent = cache.format == LKV_FORMAT_FP8_DS_MLA ? 128 : 32 * draw(input, 1, 2);
    rope = cache.format == LKV_FORMAT_MXFP4_ROPE16 ? 32 : 32 * draw(input, 0, 1);
    if (own.has_fixed_widths != 0) latent = own.latent_dim, rope = own.rope_dim;
    cache.latent_dim = static_cast<int32_t>(latent);
    const auto plane = [&](lkv_dtype dtype, int64_t row) {
      return memory.tensor(dtype, {pages, page_size, row}, kFill);
    };
    switch (cache.format) {
      case LKV_FORMAT_MXFP4:
        cache.data = plane(LKV_FLOAT4_E2M1X2, width() / 2);
        cache.scale = memory.tensor(LKV_FLOAT8_E8M0, {slots(), width() / 32}, kFill);
        break;
      case LKV_FORMAT_MXFP4_ROPE16:
        cache.data = plane(LKV_UINT8, latent / 2);
        cache.scale = plane(LKV_UINT8, latent / 32);
        cache.rope = plane(LKV_BFLOAT16, rope);
        break;
      case LKV_FORMAT_MXFP4_BLOCK16:
        cache.data = plane(LKV_UINT8, width() / 2);
        cache.scale = plane(LKV_UINT8, width() / 16);
        break;
      case LKV_FORMAT_FP8_DS_MLA:
        cache.data = plane(LKV_UINT8, latent + 4 + 2 * rope);
        break;
      case LKV_FORMAT_FP8:
      case LKV_FORMAT_FP8_FNUZ:
        cache.data = plane(cache.format == LKV_FORMAT_FP8 ? LKV_FLOAT8_E4M3 : LKV_FLOAT8_E4M3_FNUZ, width());
        // Without either, a valid append could be refused for its values.
        if (input.ConsumeBool()) {
          cache.scale = memory.tensor(LKV_FLOAT32, {1}, kFill);
        } else {
          cache.scale_value = 1;
        }
        break;
      default:  // the plain formats are numbered as their dtypes are
        cache.data = own.has_fixed_widths != 0 ? plane(LKV_UINT8, own.data_bytes) : plane(cache.format, width());
    }
  }

  [[nodiscard]] int64_t slots() const { return pages * page_size; }
  [[nodiscard]] int64_t width() const { return latent + rope; }

  lkv_cache cache{};
  int64_t pages;
  int64_t page_size;
  int64_t latent = 0;
  int64_t rope = 0;
  bool holds_keys = false;
};

// Its query is zero, so a row's lse is the logarithm of the number of tokens that it attends.
struct DecodeCall {
  DecodeCall(Input& input, Memory& memory, const CacheCall& paged)
      : batch(draw(input, 0, 3)), q_len(draw(input, 1, 3)), heads(draw(input, 1, 5)) {
    args.struct_size = sizeof args;
    args.cache = &paged.cache;
    args.sm_scale = 1;
    args.flags = static_cast<uint32_t>(draw(input, 0, LKV_NOT_CAUSAL | LKV_BATCH_INVARIANT | LKV_VALIDATE));
    if (!paged.holds_keys && draw(input, 0, 3) == 3) {
      list_slots(input, memory, paged, args.indices, args.lengths);
      if (input.ConsumeBool()) {
        args.extra_cache = &paged.cache;
        list_slots(input, memory, paged, args.extra_indices, args.extra_lengths);
      }
    } else {
      if (!paged.holds_keys && input.ConsumeBool()) args.window = draw(input, 1, 30);
      address_densely(input, memory, paged);
    }
    add_rows(input, memory, paged);
  }

  std::vector<lkv_tensor*> index_tensors() {
    return {&args.block_table, &args.seq_lens, &args.kv_indptr, &args.kv_indices,    &args.indices,
            &args.qo_indptr,   &args.visible,  &args.lengths,   &args.extra_indices, &args.extra_lengths};
  }

  lkv_decode_args args{};
  int64_t batch;
  int64_t q_len;
  int64_t heads;

 private:
  void list_slots(Input& input, Memory& memory, const CacheCall& paged, lkv_tensor& indices,
                  lkv_tensor& lengths) const {
    const int64_t topk = draw(input, 0, 40);
    indices = memory.indices(input, {batch, q_len, topk}, [&](int64_t i) { return i % (paged.slots() + 1) - 1; });
    if (input.ConsumeBool())
      lengths = memory.indices(input, {batch, q_len}, [&](int64_t) { return draw(input, 0, topk); });
  }

  void address_densely(Input& input, Memory& memory, const CacheCall& paged) {
    const int64_t way = draw(input, 0, 2);
    const int64_t entries = way == 1 ? paged.pages / std::max<int64_t>(batch, 1) : draw(input, 0, 4);
    const auto page = [&](int64_t i) { return i % paged.pages; };
    if (way == 0) args.block_table = memory.indices(input, {batch, entries}, page);
    if (way != 0) args.kv_indptr = memory.indices(input, {batch + 1}, [&](int64_t i) { return i * entries; });
    if (way == 2) args.kv_indices = memory.indices(input, {batch * entries}, page);
    const int64_t capacity = entries * paged.page_size;
    if (way == 0 || input.ConsumeBool()) {
      args.seq_lens = memory.indices(input, {batch}, [&](int64_t) { return draw(input, capacity / 2, capacity); });
    }
    if (input.ConsumeBool()) args.qo_indptr = memory.indices(input, {batch + 1}, [&](int64_t i) { return i * q_len; });
    if (input.ConsumeBool())
      args.visible = memory.indices(input, {batch * q_len}, [&](int64_t) { return draw(input, 0, capacity / 2); });
  }

  void add_rows(Input& input, Memory& memory, const CacheCall& paged) {
    const auto rows = [&](lkv_dtype dtype, int64_t width, uint8_t fill = 0) {
      std::vector<int64_t> shape{batch, q_len, heads};
      if (args.qo_indptr.dtype != LKV_ABSENT) shape = {batch * q_len, heads};
      if (width != 0) shape.push_back(width);
      return memory.tensor(dtype, shape, fill);
    };
    const lkv_dtype half = paged.cache.format == LKV_FORMAT_FP16 ? LKV_FLOAT16 : LKV_BFLOAT16;
    const lkv_dtype type =
        input.PickValueInArray<lkv_dtype>({half, LKV_FLOAT32, LKV_FLOAT8_E4M3, LKV_FLOAT8_E4M3_FNUZ});
    const bool is_fp8 = type != half && type != LKV_FLOAT32;
    const bool is_pair = paged.rope != 0 && input.ConsumeBool();
    args.q = rows(type, is_pair ? paged.latent : paged.width());
    if (is_pair) args.q_rope = rows(type, paged.rope);
    if (is_fp8) args.q_scale = memory.tensor(LKV_FLOAT32, {1}, CacheCall::kFill);
    args.out = rows(is_fp8 ? LKV_BFLOAT16 : type, paged.latent, 0xFF);
    args.lse = rows(LKV_FLOAT32, 0, 0xFF);
  }
};

// Its query is zero, so all scores tie. It addresses the keys as `dense` does its cache.
inline lkv_index_args select_call(Input& input, Memory& memory, const DecodeCall& dense) {
  const lkv_decode_args& like = dense.args;
  const auto rows = [&](lkv_dtype dtype, std::initializer_list<int64_t> row) {
    std::vector<int64_t> shape(like.q.shape, like.q.shape + like.q.ndim - 2);
    shape.insert(shape.end(), row);
    return memory.tensor(dtype, shape);
  };
  lkv_index_args args{};
  args.struct_size = sizeof args;
  args.cache = like.cache;
  args.q = rows(input.ConsumeBool() ? LKV_BFLOAT16 : LKV_FLOAT8_E4M3, {dense.heads, 128});
  args.weights = rows(LKV_FLOAT32, {dense.heads});
  args.block_table = like.block_table;
  args.seq_lens = like.seq_lens;
  args.kv_indptr = like.kv_indptr;
  args.kv_indices = like.kv_indices;
  args.qo_indptr = like.qo_indptr;
  args.visible = like.visible;
  args.chosen = rows(LKV_INT32, {draw(input, 0, 50)});
  args.counts = rows(LKV_INT32, {});
  args.flags = like.flags & (LKV_NOT_CAUSAL | LKV_VALIDATE);
  return args;
}

}  // namespace fuzz
