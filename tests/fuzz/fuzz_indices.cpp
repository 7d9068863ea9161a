// Valid shapes, any index values. A second reading of the rules says whether the call must be refused, and if not, how
// many tokens each row attends.
#include <cmath>
#include <optional>

#include "calls.hpp"

namespace fuzz {
namespace {

using Counts = std::vector<int64_t>;  // one for each query token

bool given(const lkv_tensor& tensor) { return tensor.dtype != LKV_ABSENT; }

bool rises_within(const lkv_tensor& indptr, int64_t limit) {
  int64_t previous = 0;
  for (int64_t i = 0; given(indptr) && i < indptr.shape[0]; ++i) {
    if (index_at(indptr, i) < previous || index_at(indptr, i) > limit) return false;
    previous = index_at(indptr, i);
  }
  return true;
}

std::optional<Counts> sparse_counts(const DecodeCall& call, const CacheCall& paged) {
  const lkv_tensor& indices = call.args.indices;
  Counts counts(call.batch * call.q_len);
  for (int64_t i = 0; i < count_of(indices); ++i) {
    if (index_at(indices, i) >= paged.slots()) return std::nullopt;
    if (index_at(indices, i) >= 0) ++counts[i / indices.shape[2]];
  }
  return counts;
}

std::optional<int64_t> length_of(const lkv_decode_args& args, const CacheCall& paged, int64_t request) {
  const bool by_rows = given(args.block_table);
  const lkv_tensor& table = by_rows ? args.block_table : args.kv_indices;
  const int64_t first = by_rows ? request * table.shape[1] : index_at(args.kv_indptr, request);
  const int64_t pages = by_rows ? table.shape[1] : index_at(args.kv_indptr, request + 1) - first;
  const int64_t length = given(args.seq_lens) ? index_at(args.seq_lens, request) : pages * paged.page_size;
  if (length < 0 || length > pages * paged.page_size) return std::nullopt;
  for (int64_t i = 0; given(table) && i * paged.page_size < length; ++i) {
    if (index_at(table, first + i) < 0 || index_at(table, first + i) >= paged.pages) return std::nullopt;
  }
  return length;
}

std::optional<Counts> dense_counts(const DecodeCall& call, const CacheCall& paged) {
  const lkv_decode_args& args = call.args;
  Counts counts(call.batch * call.q_len);
  const int64_t entries = given(args.kv_indices) ? args.kv_indices.shape[0] : paged.pages;
  if (!rises_within(args.kv_indptr, entries) || !rises_within(args.qo_indptr, call.batch * call.q_len))
    return std::nullopt;
  const auto first_token = [&](int64_t request) {
    return given(args.qo_indptr) ? index_at(args.qo_indptr, request) : request * call.q_len;
  };
  for (int64_t request = 0; request < call.batch; ++request) {
    const std::optional<int64_t> length = length_of(args, paged, request);
    if (!length) return std::nullopt;
    const int64_t end = first_token(request + 1);
    for (int64_t token = first_token(request); token < end; ++token) {
      const int64_t hidden = (args.flags & LKV_NOT_CAUSAL) != 0 ? 0 : end - 1 - token;
      counts[token] = given(args.visible) ? index_at(args.visible, token) : std::max<int64_t>(*length - hidden, 0);
      if (counts[token] < 0 || counts[token] > *length) return std::nullopt;
    }
  }
  return counts;
}

void fuzz_decode(Input& input, Memory& memory, const CacheCall& paged) {
  DecodeCall call(input, memory, paged);
  std::vector<lkv_tensor*> tensors = call.index_tensors();
  std::erase_if(tensors, [](const lkv_tensor* tensor) { return !given(*tensor) || count_of(*tensor) == 0; });
  while (input.remaining_bytes() > 0 && !tensors.empty()) {
    const lkv_tensor& tensor = *tensors[draw(input, 0, std::ssize(tensors) - 1)];
    const int64_t place = draw(input, 0, count_of(tensor) - 1);
    set_index(tensor, place, draw_number(input));
  }

  const auto counts = given(call.args.indices) ? sparse_counts(call, paged) : dense_counts(call, paged);
  const std::deque<Bytes> before = memory.blocks();
  require(lkv_decode(&call.args) == (counts ? LKV_OK : LKV_ERROR_VALUE), "bad values are refused, and no others");
  if (!counts) {
    require(memory.blocks() == before, "a refused call writes nothing");
    return;
  }
  for (int64_t row = 0; row < count_of(call.args.lse); ++row) {
    const float attended = std::exp(static_cast<const float*>(call.args.lse.data)[row]);
    require(std::abs(attended - static_cast<float>((*counts)[row / call.heads])) < 0.01F, "a row attends its tokens");
  }
}

void fuzz_append(Input& input, Memory& memory, const CacheCall& paged) {
  const int64_t rows = draw(input, 0, 6);
  lkv_append_args args{};
  args.struct_size = sizeof args;
  args.cache = &paged.cache;
  args.kv = memory.tensor(LKV_FLOAT32, {rows, paged.width()});
  args.slots = memory.indices(input, {rows}, [&](int64_t) { return draw_number(input); });

  std::vector<bool> named(paged.slots());
  bool valid = true;
  for (int64_t i = 0; i < rows; ++i) {
    const int64_t slot = index_at(args.slots, i);
    valid = valid && slot < paged.slots();
    if (valid && slot >= 0) named[slot] = true;
  }
  require(lkv_append(&args) == (valid ? LKV_OK : LKV_ERROR_VALUE), "bad slots are refused, and no others");
  const lkv_tensor& data = paged.cache.data;
  for (int64_t slot = 0; slot < paged.slots(); ++slot) {
    const uint8_t first = static_cast<const uint8_t*>(data.data)[slot * data.shape[2] * element_bytes(data.dtype)];
    require((first != CacheCall::kFill) == (valid && named[slot]),
            "append writes the slots of a valid call, and no others");
  }
}

}  // namespace
}  // namespace fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {  // NOLINT(readability-identifier-naming)
  fuzz::Input input(data, size);
  fuzz::Memory memory;
  const fuzz::CacheCall paged(input, memory);
  (fuzz::draw(input, 0, 7) == 7 ? fuzz::fuzz_append : fuzz::fuzz_decode)(input, memory, paged);
  return 0;
}
