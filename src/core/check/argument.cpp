#include "core/check/argument.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <ostream>

namespace lkv {
namespace {

constexpr size_t kMaxStructBytes = 4096;

// No address of a process is higher, so sums of addresses and extents fit an int64_t.
constexpr uintptr_t kMaxAddress = uintptr_t{1} << 62;

int64_t address_of(const uint8_t* pointer) { return static_cast<int64_t>(reinterpret_cast<uintptr_t>(pointer)); }

Shape strides_of(const lkv_tensor& tensor) {
  Shape strides;
  strides.ndim = tensor.ndim;
  std::copy_n(std::begin(tensor.strides), tensor.ndim, strides.sizes.begin());
  return strides;
}

}  // namespace

Shape Shape::without_last() const {
  Shape shape = *this;
  shape.sizes[--shape.ndim] = 0;
  return shape;
}

Shape Shape::with_last(int64_t size) const {
  Shape shape = *this;
  shape.sizes[ndim - 1] = size;
  return shape;
}

std::ostream& operator<<(std::ostream& stream, const Name& name) {
  stream << name.text;
  return name.index < 0 ? stream : stream << '[' << name.index << ']';
}

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '[';
  for (int axis = 0; axis < shape.ndim; ++axis) stream << (axis == 0 ? "" : ", ") << shape.sizes[axis];
  return stream << ']';
}

void check_device(const Name& name, lkv_device device) {
  if (is_known(device)) return;
  fail(LKV_ERROR_VALUE, name, " is on ", device_name(device), "; it must be on the CPU, or a CUDA or HIP device");
}

void Argument::read(const lkv_tensor& tensor, DtypeSet allowed, LastAxis last_axis) {
  if (tensor.dtype == LKV_ABSENT) fail(LKV_ERROR_TYPE, name_, " has an address but no dtype; it must be ", allowed);
  if (!allowed.has(tensor.dtype)) {
    fail(LKV_ERROR_TYPE, name_, " has dtype ", dtype_name(tensor.dtype), "; it must be ", allowed);
  }
  check_device(name_, tensor.device);
  data_ = static_cast<uint8_t*>(tensor.data);
  dtype_ = tensor.dtype;
  device_ = {tensor.device.type, tensor.device.type == LKV_DEVICE_CPU ? 0 : tensor.device.index};
  read_shape(tensor);
  read_strides(tensor, last_axis);
  if (count_ != 0) check_address();
}

void Argument::read_shape(const lkv_tensor& tensor) {
  if (tensor.ndim < 0 || tensor.ndim > LKV_MAX_DIMS) {
    fail(LKV_ERROR_VALUE, name_, " has ", tensor.ndim, " axes; no tensor may have more than ", int{LKV_MAX_DIMS});
  }
  shape_.ndim = tensor.ndim;
  for (int axis = 0; axis < ndim(); ++axis) shape_.sizes[axis] = tensor.shape[axis];

  int64_t bound = 1;  // leaves out axes of size 0, so that no product of some of the sizes can overflow
  count_ = 1;
  for (int axis = 0; axis < ndim(); ++axis) {
    if (size(axis) < 0 || __builtin_mul_overflow(bound, max<int64_t>(size(axis), 1), &bound) || bound > kMaxElements) {
      fail(LKV_ERROR_VALUE, name_, " has shape ", shape_, "; sizes must not be negative, nor multiply to more than ",
           kMaxElements);
    }
    count_ *= size(axis);
  }
}

void Argument::read_strides(const lkv_tensor& tensor, LastAxis last_axis) {
  int64_t packed = element_bytes();
  extent_ = count_ == 0 ? 0 : element_bytes();
  for (int axis = ndim() - 1; axis >= 0; --axis) {
    strides_[axis] = packed;
    if (size(axis) > 1 && count_ != 0) {
      const int64_t given = tensor.strides[axis];
      if (axis == ndim() - 1 && given != 1 && last_axis == LastAxis::kContiguous) {
        fail(LKV_ERROR_VALUE, name_, " has strides ", strides_of(tensor), "; its last axis must be contiguous");
      }
      if (given < 0 && serving_kind(device_).is_gpu) {
        fail(LKV_ERROR_VALUE, name_, " has strides ", strides_of(tensor), "; on ", serving_kind(device_).name,
             " none may be negative");
      }
      int64_t reach = 0;
      if (__builtin_mul_overflow(given, (size(axis) - 1) * element_bytes(), &reach) || reach < -kMaxElements ||
          reach > kMaxElements || extent_ + std::abs(reach) > kMaxElements) {
        fail(LKV_ERROR_VALUE, name_, " has shape ", shape_, " and strides ", strides_of(tensor),
             "; it may span at most ", kMaxElements, " bytes");
      }
      strides_[axis] = given * element_bytes();
      extent_ += std::abs(reach);
      below_ += max<int64_t>(-reach, 0);
    }
    packed = strides_[axis] * size(axis);
  }
}

void Argument::check_address() const {
  if (data_ == nullptr) fail(LKV_ERROR_VALUE, name_, " has a null address; only an empty tensor may");
  const auto address = reinterpret_cast<uintptr_t>(data_);
  if ((address & (element_bytes() - 1)) != 0) {
    fail(LKV_ERROR_VALUE, name_, " is at address ", static_cast<const void*>(data_), "; it must be aligned to its ",
         element_bytes(), "-byte elements");
  }
  if (address > kMaxAddress || address_of(data_) <= below_) {
    fail(LKV_ERROR_VALUE, name_, " is at address ", static_cast<const void*>(data_), " with shape ", shape_,
         "; it must lie within the address space");
  }
}

HeadRows Argument::head_rows(int axes) const {
  if (!*this) return {};
  const int64_t whole = ndim() == 0 ? element_bytes() : strides_[0] * size(0);
  const auto stride_at = [&](int axis) { return axis < 0 ? whole : strides_[axis]; };
  return {data_, stride_at(axes - 3), stride_at(axes - 2), stride_at(axes - 1)};
}

void Argument::require_given() const {
  if (!*this) fail(LKV_ERROR_VALUE, name_, " is missing; it is required");
}

void Argument::require_ndim(int least, int most, const char* meaning) const {
  if (*this && (ndim() < least || ndim() > most)) {
    fail(LKV_ERROR_VALUE, name_, " has shape ", shape_, "; it must be ", meaning);
  }
}

void Argument::require_shape(const Shape& wanted, const char* meaning) const {
  if (*this && shape_ != wanted) {
    fail(LKV_ERROR_VALUE, name_, " has shape ", shape_, "; it must be ", wanted, ": ", meaning);
  }
}

void Argument::require_vector_alignment(int64_t bytes) const {
  if (count_ == 0 || !serving_kind(device_).is_gpu) return;
  if ((address_of(data_) & (bytes - 1)) != 0) {
    fail(LKV_ERROR_VALUE, name_, " is at address ", static_cast<const void*>(data_), "; on ",
         serving_kind(device_).name, " it must be aligned to ", bytes, " bytes");
  }
  for (int axis = 0; axis + 1 < ndim(); ++axis) {
    if (size(axis) > 1 && (strides_[axis] & (bytes - 1)) != 0) {
      fail(LKV_ERROR_VALUE, name_, " has a stride of ", strides_[axis], " bytes on axis ", axis, "; on ",
           serving_kind(device_).name, " strides must be aligned to ", bytes, " bytes");
    }
  }
}

void Argument::require_beside(std::initializer_list<const Argument*> others) const {
  for (const Argument* other : others) {
    if (*other && (other->device_.type != device_.type || other->device_.index != device_.index)) {
      fail(LKV_ERROR_VALUE, other->name_, " is on ", device_name(other->device_), " but ", name_, " is on ",
           device_name(device_), "; all tensors of a call must be on one device");
    }
  }
}

void Argument::require_sole_owner(std::initializer_list<const Argument*> others) const {
  if (count_ == 0) return;
  if (overlaps_itself()) {
    Shape strides = shape_;
    strides.sizes = strides_;
    fail(LKV_ERROR_VALUE, name_, " has shape ", shape_, " and strides of ", strides,
         " bytes, so it overlaps itself; each element that is written needs memory of its own");
  }
  for (const Argument* other : others) {
    if (other->count_ != 0 && overlaps(*other)) {
      fail(LKV_ERROR_VALUE, name_, " overlaps ", other->name_, "; a tensor that is written needs memory of its own");
    }
  }
}

// Each axis must step over all that the axes of smaller stride span.
bool Argument::overlaps_itself() const {
  for (int axis = 0; axis < ndim(); ++axis) {
    if (size(axis) == 1) continue;
    const int64_t step = std::abs(strides_[axis]);
    int64_t span = element_bytes();
    for (int inner = 0; inner < ndim(); ++inner) {
      if (inner != axis && std::abs(strides_[inner]) <= step) span += std::abs(strides_[inner]) * (size(inner) - 1);
    }
    if (step < span) return true;
  }
  return false;
}

// The bytes that it touches when addresses are taken modulo `period`.
Argument::Bytes Argument::bytes_within(int64_t period) const {
  Bytes bytes{(address_of(data_) - below_) % period, element_bytes()};
  for (int axis = 0; axis < ndim(); ++axis) {
    if (strides_[axis] % period != 0) bytes.count += std::abs(strides_[axis]) * (size(axis) - 1);
  }
  return bytes;
}

// Views of one buffer often interleave, as two slices of its columns do. They are apart if, modulo one of their
// strides, they touch different bytes.
bool Argument::overlaps(const Argument& other) const {
  const int64_t distance = (address_of(other.data_) - other.below_) - (address_of(data_) - below_);
  if (distance >= extent_ || -distance >= other.extent_) return false;
  for (const Argument* tensor : {this, &other}) {
    for (int axis = 0; axis < tensor->ndim(); ++axis) {
      const int64_t period = std::abs(tensor->strides_[axis]);
      if (period == 0) continue;
      const Bytes mine = bytes_within(period);
      const Bytes theirs = other.bytes_within(period);
      const int64_t gap = (theirs.first - mine.first + period) % period;
      if (gap >= mine.count && period - gap >= theirs.count) return false;
    }
  }
  return true;
}

PagedRows::PagedRows(const Argument& tensor) {
  constexpr const char* kMeaning = "[pages, page_size, row] or [tokens, row], with at most one more axis, of size 1";
  const bool fourth_axis_fits = tensor.ndim() == 4 && (tensor.size(1) == 1 || tensor.size(2) == 1);
  tensor.require_ndim(2, fourth_axis_fits ? 4 : 3, kMeaning);
  const int row_axis = tensor.ndim() == 4 && tensor.size(1) == 1 ? 2 : 1;
  pages = tensor.size(0);
  page_size = tensor.ndim() == 2 ? 1 : tensor.size(row_axis);
  plane.base = tensor.data();
  plane.page_stride = tensor.byte_stride(0);
  plane.row_stride = page_size == 1 ? plane.page_stride : tensor.byte_stride(row_axis);
}

Factor check_factor(const Argument& tensor, float value) {
  if (!std::isfinite(value)) fail(LKV_ERROR_VALUE, tensor.name(), " is ", value, "; it must be finite");
  if (!tensor) return {nullptr, value == 0 ? 1 : value};
  if (value != 0) {
    fail(LKV_ERROR_VALUE, tensor.name(), " is given both as a tensor and as the value ", value, "; give one of them");
  }
  if (tensor.count() != 1) {
    fail(LKV_ERROR_VALUE, tensor.name(), " has shape ", tensor.shape(), "; it must have one element");
  }
  return {reinterpret_cast<const float*>(tensor.data()), 1};
}

void check_flags(uint64_t flags, uint64_t known) {
  if ((flags & ~known) != 0) fail(LKV_ERROR_VALUE, "flags is ", flags, "; only the bits of ", known, " have a meaning");
}

size_t check_struct(const char* name, const void* given, size_t size, size_t first_size) {
  const auto* bytes = &checked_pointer(name, static_cast<const uint8_t*>(given));
  size_t claimed = 0;
  std::memcpy(&claimed, bytes, sizeof claimed);
  if (claimed < first_size || claimed > kMaxStructBytes) {
    fail(LKV_ERROR_VALUE, name, ".struct_size is ", claimed, "; it must be the struct's sizeof, ", size);
  }
  if (claimed > size && std::any_of(bytes + size, bytes + claimed, [](uint8_t byte) { return byte != 0; })) {
    fail(LKV_ERROR_UNSUPPORTED, name, ".struct_size is ", claimed, " and a field of a later release is set; this one ",
         "knows the first ", size, " bytes");
  }
  return min(claimed, size);
}

}  // namespace lkv
