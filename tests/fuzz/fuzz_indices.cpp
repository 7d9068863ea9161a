// Valid shapes, any index values. A second reading of the rules says whether the call must be refused, and if not, how
// many tokens each row attends.
#include <cmath>
#include <optional>

#include "calls.hpp"

namespace fuzz {
namespace {

using Counts = std::vector<int64_t>;  // one for each query token
constexpr int64_t kNoToken = int64_t{1} << 40;

bool given(const lkv_tensor& tensor) { return tensor.dtype != LKV_ABSENT; }

bool rises_within(const lkv_tensor& indptr, int64_t limit) {
  int64_t previous = 0;
  for (int64_t i = 0; given(indptr) && i < indptr.shape[0]; ++i) {
    if (index_at(indptr, i) < previous || index_at(indptr, i) > limit) return false;
    previous = index_at(indptr, i);
  }
  return true;
}

// Returns whether the lists are valid.
bool add_lists(const lkv_tensor& indices, const lkv_tensor& lengths, const CacheCall& paged, Counts& counts) {
  const int64_t topk = indices.shape[2];
  for (int64_t token = 0; given(indices) && token < std::ssize(counts); ++token) {
    const int64_t length = given(lengths) ? index_at(lengths, token) : topk;
    if (length < 0 || length > topk) return false;
    for (int64_t i = token * topk; i < token * topk + length; ++i) {
      if (index_at(indices, i) >= paged.slots()) return false;
      if (index_at(indices, i) >= 0) ++counts[token];
    }
  }
  return true;
}

std::optional<Counts> sparse_counts(const DecodeCall& call, const CacheCall& paged) {
  const lkv_decode_args& args = call.args;
  Counts counts(call.batch * call.q_len);
  const bool valid = add_lists(args.indices, args.lengths, paged, counts) &&
                     add_lists(args.extra_indices, args.extra_lengths, paged, counts);
  return valid ? std::optional(counts) : std::nullopt;
}

// The pages before that of token `first_used` may be anything.
std::optional<int64_t> length_of(const lkv_decode_args& args, const CacheCall& paged, int64_t request,
                                 int64_t first_used) {
  const bool by_rows = given(args.block_table);
  const lkv_tensor& table = by_rows ? args.block_table : args.kv_indices;
  const int64_t first = by_rows ? request * table.shape[1] : index_at(args.kv_indptr, request);
  const int64_t pages = by_rows ? table.shape[1] : index_at(args.kv_indptr, request + 1) - first;
  const int64_t length = given(args.seq_lens) ? index_at(args.seq_lens, request) : pages * paged.page_size;
  if (length < 0 || length > pages * paged.page_size) return std::nullopt;
  for (int64_t i = first_used / paged.page_size; given(table) && i * paged.page_size < length; ++i) {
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
    const std::optional<int64_t> length = length_of(args, paged, request, kNoToken);
    if (!length) return std::nullopt;
    int64_t first_used = args.window == 0 ? 0 : kNoToken;
    const int64_t end = first_token(request + 1);
    for (int64_t token = first_token(request); token < end; ++token) {
      const int64_t hidden = (args.flags & LKV_NOT_CAUSAL) != 0 ? 0 : end - 1 - token;
      counts[token] = given(args.visible) ? index_at(args.visible, token) : std::max<int64_t>(*length - hidden, 0);
      if (counts[token] < 0 || counts[token] > *length) return std::nullopt;
      if (args.window == 0 || counts[token] == 0) continue;
      first_used = std::min(first_used, std::max<int64_t>(counts[token] - args.window, 0));
      counts[token] = std::min(counts[token], args.window);
    }
    if (!length_of(args, paged, request, first_used)) return std::nullopt;
  }
  return counts;
}

void check_select(const lkv_index_args& args, const std::optional<Counts>& seen) {
  require(lkv_select(&args) == (seen ? LKV_OK : LKV_ERROR_VALUE), "bad values are refused, and no others");
  const int64_t topk = args.chosen.shape[args.chosen.ndim - 1];
  for (int64_t token = 0; seen && token < std::ssize(*seen); ++token) {
    require(index_at(args.counts, token) == std::min((*seen)[token], topk), "a list is as long as it can be");
  }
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
  if (paged.holds_keys) return check_select(select_call(input, memory, call), counts);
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
    const int64_t row_bytes = data.shape[2] * element_bytes(data.dtype);
    const int64_t later_scales = paged.holds_keys ? 4 : paged.cache.format == LKV_FORMAT_FP8_DS_V4 ? 8 : 0;
    const uint8_t first =
        static_cast<const uint8_t*>(data.data)[slot * row_bytes - slot % paged.page_size * later_scales];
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
