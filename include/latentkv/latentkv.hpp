// latentkv for C++20: the C ABI's structs, with exceptions for its statuses and owners for its memory.
// The functions fill in a copy's `struct_size` and `cache`, so designated initializers serve.
#ifndef LATENTKV_LATENTKV_HPP
#define LATENTKV_LATENTKV_HPP

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>

#include "latentkv/latentkv.h"

namespace latentkv {

class Error : public std::runtime_error {
 public:
  Error(lkv_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  [[nodiscard]] lkv_status status() const noexcept { return status_; }

 private:
  lkv_status status_;
};

inline void check(lkv_status status) {
  if (status != LKV_OK) throw Error(status, lkv_last_error());
}

inline constexpr lkv_device kCpu{LKV_DEVICE_CPU, 0};
constexpr lkv_device cuda(int32_t index = 0) { return {LKV_DEVICE_CUDA, index}; }
constexpr lkv_device hip(int32_t index = 0) { return {LKV_DEVICE_HIP, index}; }

// A view of packed memory. Set its `strides` afterwards for any other layout.
inline lkv_tensor tensor(const void* data, lkv_dtype dtype, std::initializer_list<int64_t> shape,
                         lkv_device device = kCpu) {
  if (shape.size() > LKV_MAX_DIMS) {
    throw Error(LKV_ERROR_VALUE, "shape has " + std::to_string(shape.size()) + " axes; it may have at most " +
                                     std::to_string(LKV_MAX_DIMS));
  }
  lkv_tensor view{const_cast<void*>(data), device, dtype, static_cast<int32_t>(shape.size()), {}, {}};
  uint64_t stride = 1;  // unsigned, so that a shape that overflows reaches the library's refusal
  for (size_t axis = shape.size(); axis-- > 0;) {
    view.shape[axis] = std::data(shape)[axis];
    view.strides[axis] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(view.shape[axis]);
  }
  return view;
}

// What to allocate for a cache. By default its widths are the format's own, or else 512 + 64.
inline lkv_format_info describe_format(lkv_format format, int32_t latent_dim = 0, int32_t rope_dim = 64) {
  lkv_format_info info{};
  info.struct_size = sizeof info;
  check(lkv_format_describe(format, latent_dim, rope_dim, &info));
  return info;
}

// A checked view of a cache. It owns no memory.
class Cache {
 public:
  explicit Cache(const lkv_cache& fields) : fields_(fields) {
    fields_.struct_size = sizeof fields_;
    info_.struct_size = sizeof info_;
    check(lkv_cache_describe(&fields_, &info_));
  }

  [[nodiscard]] const lkv_cache& fields() const noexcept { return fields_; }
  [[nodiscard]] const lkv_cache_info& info() const noexcept { return info_; }

 private:
  lkv_cache fields_;
  lkv_cache_info info_{};
};

// Uninitialized memory on a device.
class Buffer {
 public:
  Buffer(size_t bytes, lkv_device device) : memory_(allocate(bytes, device), Free{device}), bytes_(bytes) {}

  [[nodiscard]] void* data() const noexcept { return memory_.get(); }
  [[nodiscard]] size_t bytes() const noexcept { return memory_ ? bytes_ : 0; }

 private:
  struct Free {
    lkv_device device;
    void operator()(void* memory) const noexcept { lkv_free(device, memory); }
  };

  static void* allocate(size_t bytes, lkv_device device) {
    void* memory = nullptr;
    check(lkv_allocate(device, bytes, &memory));
    return memory;
  }

  std::unique_ptr<void, Free> memory_;
  size_t bytes_;
};

// Scratch memory for one decode call at a time, on any stream. Making it waits for `stream`.
class Workspace : public Buffer {
 public:
  Workspace(size_t bytes, lkv_device device, void* stream = nullptr) : Buffer(bytes, device) {
    check(lkv_workspace_prepare(data(), bytes, device, stream));
  }
};

struct Explanation {
  std::string kernel;
  std::string reason;
};

namespace detail {
template <class Args>
Args completed(Args args, const Cache& cache) {
  args.struct_size = sizeof args;
  args.cache = &cache.fields();
  return args;
}
}  // namespace detail

// Dense or, with `indices`, sparse.
inline void decode(const Cache& cache, const lkv_decode_args& args) {
  const lkv_decode_args complete = detail::completed(args, cache);
  check(lkv_decode(&complete));
}

inline void decode(const Cache& cache, lkv_decode_args args, Workspace& workspace) {
  args.workspace = workspace.data();
  args.workspace_bytes = workspace.bytes();
  decode(cache, args);
}

inline Explanation explain(const Cache& cache, const lkv_decode_args& args) {
  const lkv_decode_args complete = detail::completed(args, cache);
  const char* kernel = nullptr;
  const char* reason = nullptr;
  check(lkv_explain(&complete, &kernel, &reason));
  return {kernel, reason};
}

inline size_t workspace_size(const Cache& cache, const lkv_decode_args& args) {
  const lkv_decode_args complete = detail::completed(args, cache);
  size_t bytes = 0;
  check(lkv_workspace_size(&complete, &bytes));
  return bytes;
}

inline void append(const Cache& cache, const lkv_append_args& args) {
  const lkv_append_args complete = detail::completed(args, cache);
  check(lkv_append(&complete));
}

inline void fp8_scale(const lkv_tensor& kv, const lkv_tensor& scale, void* stream = nullptr) {
  check(lkv_fp8_scale(&kv, &scale, stream));
}

inline void fp8_fnuz_scale(const lkv_tensor& kv, const lkv_tensor& scale, void* stream = nullptr) {
  check(lkv_fp8_fnuz_scale(&kv, &scale, stream));
}

inline void dequantize(const Cache& cache, const lkv_tensor& out, void* stream = nullptr) {
  check(lkv_dequantize(&cache.fields(), &out, stream));
}

inline void gather(const Cache& cache, const lkv_gather_args& args) {
  const lkv_gather_args complete = detail::completed(args, cache);
  check(lkv_gather(&complete));
}

inline void index_scores(const Cache& keys, const lkv_index_args& args) {
  const lkv_index_args complete = detail::completed(args, keys);
  check(lkv_index_scores(&complete));
}

inline void select(const Cache& keys, const lkv_index_args& args) {
  const lkv_index_args complete = detail::completed(args, keys);
  check(lkv_select(&complete));
}

inline size_t index_workspace_size(const Cache& keys, const lkv_index_args& args) {
  const lkv_index_args complete = detail::completed(args, keys);
  size_t bytes = 0;
  check(lkv_index_workspace_size(&complete, &bytes));
  return bytes;
}

inline void merge(std::span<const lkv_tensor> outs, std::span<const lkv_tensor> lses, const lkv_tensor& out,
                  const lkv_tensor& lse = {}, void* stream = nullptr) {
  if (outs.size() != lses.size()) {
    throw Error(LKV_ERROR_VALUE, "outs has " + std::to_string(outs.size()) + " parts and lses " +
                                     std::to_string(lses.size()) + "; both need the same number");
  }
  const lkv_merge_args args{sizeof args, outs.data(), lses.data(), static_cast<int64_t>(outs.size()), out, lse, stream};
  check(lkv_merge(&args));
}

inline void synchronize(lkv_device device, void* stream = nullptr) { check(lkv_synchronize(device, stream)); }

inline void set_threads(int32_t count) { check(lkv_set_threads(count)); }
inline int32_t threads() { return lkv_threads(); }

// JSON.
inline std::string describe_system() {
  const char* json = nullptr;
  check(lkv_describe_system(&json));
  return json;
}

}  // namespace latentkv

#endif
