// One tensor argument, and the checks that apply to any. None allocates or builds text unless it fails.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <iosfwd>

#include "core/device.hpp"
#include "core/error.hpp"
#include "core/format/dtype.hpp"
#include "core/views.hpp"

namespace lkv {

constexpr int64_t kMaxElements = int64_t{1} << 48;  // of a tensor; also the bytes from its first element to its last
constexpr int64_t kMaxWidth = int64_t{1} << 16;     // of the latent part, and of the rope part
constexpr int kVectorBytes = 16;                    // what a GPU kernel loads at once

// What a message calls an argument.
struct Name {
  const char* text = "";
  int64_t index = -1;  // its place in a list, if it is in one
};

struct Shape {
  std::array<int64_t, LKV_MAX_DIMS> sizes{};
  int ndim = 0;

  Shape() = default;
  Shape(std::initializer_list<int64_t> given) {
    for (const int64_t size : given) sizes[ndim++] = size;
  }

  [[nodiscard]] Shape without_last() const;
  [[nodiscard]] Shape with_last(int64_t size) const;
  bool operator==(const Shape&) const = default;
};

std::ostream& operator<<(std::ostream& stream, const Name& name);
std::ostream& operator<<(std::ostream& stream, const Shape& shape);

void check_device(const Name& name, lkv_device device);

enum class LastAxis : uint8_t { kContiguous, kAnyStride };

// Once built, a tensor is absent, or has an allowed dtype, a known device, an aligned address and sizes that can't
// overflow. The stride of an axis of size 1 never matters, so it reads as if the axis were packed.
class Argument {
 public:
  Argument() = default;
  Argument(Name name, const lkv_tensor& tensor, DtypeSet allowed, LastAxis last_axis = LastAxis::kContiguous)
      : name_(name) {
    if (tensor.dtype != LKV_ABSENT || tensor.data != nullptr) read(tensor, allowed, last_axis);  // most are absent
  }

  explicit operator bool() const { return dtype_ != LKV_ABSENT; }
  [[nodiscard]] const Name& name() const { return name_; }
  [[nodiscard]] lkv_dtype dtype() const { return dtype_; }
  [[nodiscard]] lkv_device device() const { return device_; }
  [[nodiscard]] uint8_t* data() const { return data_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] int ndim() const { return shape_.ndim; }
  [[nodiscard]] int64_t count() const { return count_; }
  [[nodiscard]] int64_t size(int axis) const { return shape_.sizes[axis]; }
  [[nodiscard]] int64_t width() const { return size(ndim() - 1); }
  [[nodiscard]] int64_t element_bytes() const { return kDtypes[dtype_].bytes; }
  [[nodiscard]] int64_t byte_stride(int axis) const { return strides_[axis]; }
  [[nodiscard]] int64_t stride(int axis) const { return strides_[axis] / element_bytes(); }
  [[nodiscard]] Indices indices() const { return {data_, dtype_ == LKV_INT64, dtype_ != LKV_ABSENT}; }

  // The first `axes` axes as (request, token, head); missing ones are the outermost.
  [[nodiscard]] HeadRows head_rows(int axes) const;

  void require_given() const;

  // The rest pass an absent tensor.
  void require_ndim(int least, int most, const char* meaning) const;
  void require_shape(const Shape& wanted, const char* meaning) const;
  void require_vector_alignment(int64_t bytes = kVectorBytes) const;  // on a GPU
  void require_beside(std::initializer_list<const Argument*> others) const;

  // For a tensor that the call writes: no two of its elements share memory, and it shares none with the others.
  void require_sole_owner(std::initializer_list<const Argument*> others) const;

 private:
  struct Bytes {
    int64_t first;
    int64_t count;
  };

  void read(const lkv_tensor& tensor, DtypeSet allowed, LastAxis last_axis);
  void read_shape(const lkv_tensor& tensor);
  void read_strides(const lkv_tensor& tensor, LastAxis last_axis);
  void check_address() const;
  [[nodiscard]] Bytes bytes_within(int64_t period) const;
  [[nodiscard]] bool overlaps_itself() const;
  [[nodiscard]] bool overlaps(const Argument& other) const;

  Name name_;
  uint8_t* data_ = nullptr;
  lkv_device device_{};
  lkv_dtype dtype_ = LKV_ABSENT;
  Shape shape_;
  std::array<int64_t, LKV_MAX_DIMS> strides_{};  // in bytes
  int64_t count_ = 0;
  int64_t below_ = 0;  // bytes that it reaches below data_, through negative strides
  int64_t extent_ = 0;
};

// A tensor of [pages, page_size, row] or [tokens, row], perhaps with one more axis of size 1.
struct PagedRows {
  Plane plane;
  int64_t pages = 0;
  int64_t page_size = 1;

  explicit PagedRows(const Argument& tensor);
};

// An empty tensor may have no address, and then no part of it has one.
template <class Rows>
Rows shifted(Rows rows, int64_t bytes) {
  if (rows.base != nullptr) rows.base += bytes;
  return rows;
}

// A scale given as one float32 or by value, where 0 means not given.
Factor check_factor(const Argument& tensor, float value);

void check_flags(uint64_t flags, uint64_t known);

// Refuses a null struct, or one shorter than in its first release. One from a later release passes if it leaves its new
// fields zero. Returns how many of its bytes this release knows.
size_t check_struct(const char* name, const void* given, size_t size, size_t first_size);

// For a struct that has never grown.
template <class Struct>
const Struct& checked_struct(const char* name, const Struct* given) {
  check_struct(name, given, sizeof(Struct), sizeof(Struct));
  return *given;
}

// For one that has. The fields that an earlier release lacks are zero in the copy.
template <class Struct>
Struct checked_copy(const char* name, const Struct* given, size_t first_size) {
  Struct copy{};
  const size_t known = check_struct(name, given, sizeof(Struct), first_size);
  std::memcpy(&copy, given, known);
  return copy;
}

template <class T>
T& checked_pointer(const char* name, T* given) {
  if (given == nullptr) fail(LKV_ERROR_VALUE, name, " is null; it is required");
  return *given;
}

}  // namespace lkv
