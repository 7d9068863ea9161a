// Damages the structs of a valid call: dtypes, shapes, strides, devices, addresses, sizes and options. A tensor is then
// given exactly the memory that it claims, so any access that ASan reports is the library's fault.
#include <functional>
#include <limits>
#include <string_view>

#include "calls.hpp"

namespace fuzz {
namespace {

constexpr int64_t kMostBytes = 1 << 18;  // of a tensor that gets memory

// Bytes before and from a tensor's address.
struct Reach {
  int64_t below = 0;
  int64_t above = 0;
  bool fits = true;
};

Reach reach_of(const lkv_tensor& tensor) {
  Reach reach{0, element_bytes(tensor.dtype)};
  if (tensor.ndim < 0 || tensor.ndim > LKV_MAX_DIMS) return reach;
  int64_t count = 1;
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    const int64_t size = tensor.shape[axis];
    const int64_t stride = size > 1 ? tensor.strides[axis] : 0;
    if (size > kMostBytes || stride > kMostBytes || stride < -kMostBytes) return {0, 0, false};
    count *= std::max<int64_t>(size, 1);
    if (count > kMostBytes) return {0, 0, false};
    if (size > 1)
      (stride < 0 ? reach.below : reach.above) += std::abs(stride) * (size - 1) * element_bytes(tensor.dtype);
  }
  reach.fits = reach.below + reach.above <= kMostBytes;
  return reach;
}

// The parts of a call that can be damaged.
class Target {
 public:
  Target(Input& input, Memory& memory, lkv_cache& cache) : input_(input), memory_(memory) {
    add({&cache.data, &cache.scale, &cache.rope});
    add_size(cache.struct_size);
    add_number(cache.format);
    add_number(cache.latent_dim);
    add_float(cache.scale_value);
  }

  void add(const std::vector<lkv_tensor*>& tensors) { tensors_.insert(tensors_.end(), tensors.begin(), tensors.end()); }
  void add_damage(std::function<void()> damage) { damages_.push_back(std::move(damage)); }

  // A larger struct_size would claim memory that isn't there.
  void add_size(size_t& size) {
    add_damage([this, &size] { size = draw(input_, 0, static_cast<int64_t>(size)); });
  }

  template <class Number>
  void add_number(Number& number) {
    add_damage([this, &number] { number = static_cast<Number>(draw_number(input_)); });
  }

  void add_float(float& value) {
    using Limits = std::numeric_limits<float>;
    add_damage([this, &value] {
      value = input_.PickValueInArray(
          {0.0F, -1.0F, Limits::max(), Limits::denorm_min(), Limits::infinity(), Limits::quiet_NaN()});
    });
  }

  void damage() {
    for (; input_.remaining_bytes() > 0 && damage_count_ < 8; ++damage_count_) {
      if (draw(input_, 0, 4) == 4) {
        damages_[draw(input_, 0, std::ssize(damages_) - 1)]();
      } else {
        damage(pick());
      }
    }
  }

  [[nodiscard]] bool is_backed() const {
    return std::all_of(tensors_.begin(), tensors_.end(),
                       [](const lkv_tensor* tensor) { return reach_of(*tensor).fits; });
  }

  // Makes the call, which may write only the blocks that hold `outputs`, and those only if it succeeds.
  void expect(const std::function<lkv_status()>& call, const std::vector<const void*>& outputs = {}) {
    const std::deque<Bytes> before = memory_.blocks();
    const lkv_status status = call();
    require(status >= LKV_OK && status <= LKV_ERROR_DEVICE, "the status is one of those declared");
    require(status == LKV_OK || damage_count_ > 0, "a valid call succeeds");
    require(status == LKV_OK || names_an_argument(lkv_last_error()), "a refusal starts with the argument's name");
    for (size_t i = 0; i < before.size(); ++i) {
      const Bytes& block = memory_.blocks()[i];
      const bool is_output = std::any_of(outputs.begin(), outputs.end(), [&](const void* address) {
        return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(block.data()) < block.size();
      });
      require(block == before[i] || (is_output && status == LKV_OK), "only a successful call's outputs change");
    }
  }

 private:
  static bool names_an_argument(std::string_view message) {
    static const std::vector<std::string_view> kNames{
        "args",      "block_table", "cache",    "count",   "flags",          "indices", "kv",     "lse",
        "max_q_len", "out",         "q ",       "q_",      "qo_indptr",      "row ",    "scale",  "seq_lens",
        "sink",      "slots",       "sm_scale", "visible", "workspace",      "chosen",  "extra_", "keys",
        "lengths",   "scores",      "weights",  "window",  "the call is on "};
    return std::any_of(kNames.begin(), kNames.end(), [&](std::string_view name) { return message.starts_with(name); });
  }

  lkv_tensor& pick() { return *tensors_[draw(input_, 0, std::ssize(tensors_) - 1)]; }

  void damage(lkv_tensor& tensor) {
    enum Kind : uint8_t {
      kShape,
      kStride,
      kDtype,
      kAxes,
      kDevice,
      kRemove,
      kCopy,
      kResize,
      kNull,
      kMisalign,
      kOverlap
    };
    const int64_t axis = draw(input_, 0, LKV_MAX_DIMS - 1);
    const auto kind = static_cast<Kind>(draw(input_, kShape, kOverlap));
    switch (kind) {
      case kShape:
        tensor.shape[axis] = draw_number(input_);
        break;
      case kStride:
        tensor.strides[axis] = input_.ConsumeBool() ? draw_number(input_) : -(tensor.strides[axis] % kMostBytes);
        break;
      case kDtype:
        tensor.dtype = static_cast<lkv_dtype>(draw_number(input_));
        break;
      case kAxes:
        tensor.ndim = static_cast<int32_t>(draw_number(input_));
        break;
      case kDevice:
        tensor.device = {static_cast<int32_t>(draw(input_, -1, 3)), static_cast<int32_t>(draw(input_, -1, 1))};
        break;
      case kRemove:
        tensor = {};
        return;
      case kCopy:
        tensor = pick();
        return;
      case kResize:
        resize_together(tensor.shape[axis], draw_number(input_));
        return;
      case kNull:
        tensor.data = nullptr;
        return;
      case kMisalign:
        back(tensor, draw(input_, 1, 15));
        return;
      case kOverlap:
        move_into_another_block(tensor);
        return;
    }
    back(tensor, 0);
  }

  // Sizes that must agree are rarely changed together by chance.
  void resize_together(int64_t from, int64_t to) {
    for (lkv_tensor* tensor : tensors_) {
      if (tensor->dtype == LKV_ABSENT || std::count(std::begin(tensor->shape), std::end(tensor->shape), from) == 0)
        continue;
      std::replace(std::begin(tensor->shape), std::end(tensor->shape), from, to);
      back(*tensor, 0);
    }
  }

  void back(lkv_tensor& tensor, int64_t offset) {
    const Reach reach = reach_of(tensor);
    if (reach.fits) tensor.data = memory_.allocate(offset + reach.below + reach.above) + offset + reach.below;
  }

  void move_into_another_block(lkv_tensor& tensor) {
    const Reach reach = reach_of(tensor);
    Bytes& block = memory_.blocks()[draw(input_, 0, std::ssize(memory_.blocks()) - 1)];
    const int64_t room = std::ssize(block) - reach.below - reach.above;
    if (reach.fits && room >= 0) tensor.data = block.data() + draw(input_, 0, room) + reach.below;
  }

  Input& input_;
  Memory& memory_;
  std::vector<lkv_tensor*> tensors_;
  std::vector<std::function<void()>> damages_;
  int damage_count_ = 0;
};

void fuzz_index(Input& input, Memory& memory, const DecodeCall& dense, Target& target) {
  lkv_index_args args = select_call(input, memory, dense);
  const bool selects = input.ConsumeBool();
  if (!selects) {
    std::vector<int64_t> shape(args.chosen.shape, args.chosen.shape + args.chosen.ndim);
    shape.back() = 100;  // no request is longer
    args.scores = memory.tensor(LKV_FLOAT32, shape);
    args.chosen = args.counts = {};
  }
  target.add({&args.q, &args.weights, &args.block_table, &args.seq_lens, &args.kv_indptr, &args.kv_indices,
              &args.qo_indptr, &args.visible, &args.scores, &args.chosen, &args.counts});
  target.add_size(args.struct_size);
  target.add_number(args.max_q_len);
  target.add_number(args.flags);
  target.damage();
  size_t bytes = 0;
  target.expect([&] { return lkv_index_workspace_size(&args, &bytes); });
  if (!target.is_backed()) return;
  target.expect([&] { return (selects ? lkv_select : lkv_index_scores)(&args); },
                {args.scores.data, args.chosen.data, args.counts.data});
}

void fuzz_decode(Input& input, Memory& memory, CacheCall& paged, Target& target) {
  DecodeCall call(input, memory, paged);
  if (paged.holds_keys) return fuzz_index(input, memory, call, target);
  lkv_decode_args& args = call.args;
  if (input.ConsumeBool()) args.sink = memory.tensor(LKV_FLOAT32, {call.heads});
  target.add({&args.q, &args.q_rope, &args.q_scale, &args.out, &args.lse, &args.sink});
  target.add(call.index_tensors());
  target.add_size(args.struct_size);
  target.add_number(args.max_q_len);
  target.add_number(args.flags);
  target.add_number(args.window);
  target.add_float(args.sm_scale);
  target.add_float(args.q_scale_value);
  target.add_damage([&] { args.cache = nullptr; });
  target.add_damage([&] {
    const int64_t offset = draw(input, 0, 2);
    args.workspace_bytes = draw(input, 0, kMostBytes);
    args.workspace = memory.allocate(args.workspace_bytes + offset) + offset;
  });
  target.damage();

  // These read no tensor, so they take sizes that no memory could back.
  size_t bytes = 0;
  const char* kernel = nullptr;
  const char* reason = nullptr;
  target.expect([&] { return lkv_workspace_size(&args, &bytes); });
  target.expect([&] { return lkv_explain(&args, &kernel, &reason); });
  if (target.is_backed())
    target.expect([&] { return lkv_decode(&args); }, {args.out.data, args.lse.data, args.workspace});
}

void fuzz_append(Input& input, Memory& memory, CacheCall& paged, Target& target) {
  const int64_t rows = draw(input, 0, paged.slots());
  const auto type = static_cast<lkv_dtype>(draw(input, LKV_BFLOAT16, LKV_FLOAT32));
  const bool is_pair = paged.rope != 0 && input.ConsumeBool();
  lkv_append_args args{};
  args.struct_size = sizeof args;
  args.cache = &paged.cache;
  args.kv = memory.tensor(type, {rows, is_pair ? paged.latent : paged.width()}, input.ConsumeIntegral<uint8_t>());
  if (is_pair) args.kv_rope = memory.tensor(type, {rows, paged.rope});
  if (input.ConsumeBool()) args.slots = memory.indices(input, {rows}, [](int64_t i) { return i - 1; });
  lkv_tensor scale = memory.tensor(LKV_FLOAT32, {1});
  target.add({&args.kv, &args.kv_rope, &args.slots, &scale});
  target.add_size(args.struct_size);
  target.damage();
  if (!target.is_backed()) return;
  target.expect([&] { return lkv_append(&args); },
                {paged.cache.data.data, paged.cache.scale.data, paged.cache.rope.data});
  target.expect([&] { return lkv_fp8_scale(&args.kv, &scale, nullptr); }, {scale.data});
  target.expect([&] { return lkv_fp8_fnuz_scale(&args.kv, &scale, nullptr); }, {scale.data});
}

void fuzz_dequantize(Input& /*input*/, Memory& memory, CacheCall& paged, Target& target) {
  lkv_tensor out = memory.tensor(LKV_FLOAT32, {paged.pages, paged.page_size, paged.width()});
  target.add({&out});
  target.damage();
  if (!target.is_backed()) return;
  lkv_cache_info info{};
  info.struct_size = sizeof info;
  target.expect([&] { return lkv_cache_describe(&paged.cache, &info); });
  target.expect([&] { return lkv_dequantize(&paged.cache, &out, nullptr); }, {out.data});
}

void fuzz_gather(Input& input, Memory& memory, CacheCall& paged, Target& target) {
  const int64_t rows = draw(input, 0, paged.slots());
  lkv_gather_args args{};
  args.struct_size = sizeof args;
  args.cache = &paged.cache;
  args.slots = memory.indices(input, {rows}, [](int64_t i) { return i - 1; });
  args.out = memory.tensor(static_cast<lkv_dtype>(draw(input, LKV_BFLOAT16, LKV_FLOAT32)), {rows, paged.width()});
  target.add({&args.slots, &args.out});
  target.add_size(args.struct_size);
  target.damage();
  if (target.is_backed()) target.expect([&] { return lkv_gather(&args); }, {args.out.data});
}

void fuzz_merge(Input& input, Memory& memory, CacheCall& /*paged*/, Target& target) {
  const auto type = static_cast<lkv_dtype>(draw(input, LKV_BFLOAT16, LKV_FLOAT32));
  const int64_t count = draw(input, 1, 3);
  std::vector<int64_t> rows(draw(input, 0, 3));
  for (int64_t& size : rows) size = draw(input, 0, 3);
  std::vector<int64_t> shape = rows;
  shape.push_back(draw(input, 1, 70));

  std::vector<lkv_tensor> outs(count);
  std::vector<lkv_tensor> lses(count);
  for (int64_t i = 0; i < count; ++i) {
    outs[i] = memory.tensor(type, shape, CacheCall::kFill);
    lses[i] = memory.tensor(LKV_FLOAT32, rows, input.ConsumeIntegral<uint8_t>());
    target.add({&outs[i], &lses[i]});
  }
  lkv_merge_args args{
      sizeof args, outs.data(), lses.data(), count, memory.tensor(type, shape), memory.tensor(LKV_FLOAT32, rows),
      nullptr};
  target.add({&args.out, &args.lse});
  target.add_size(args.struct_size);
  target.add_damage([&] { args.count = std::min(draw_number(input), count); });
  target.add_damage([&] { (input.ConsumeBool() ? args.outs : args.lses) = nullptr; });
  target.damage();
  if (target.is_backed()) target.expect([&] { return lkv_merge(&args); }, {args.out.data, args.lse.data});
}

}  // namespace
}  // namespace fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {  // NOLINT(readability-identifier-naming)
  using namespace fuzz;
  Input input(data, size);
  Memory memory;
  CacheCall paged(input, memory);
  Target target(input, memory, paged.cache);
  input.PickValueInArray({fuzz_decode, fuzz_decode, fuzz_append, fuzz_dequantize, fuzz_gather, fuzz_merge})(
      input, memory, paged, target);
  return 0;
}
