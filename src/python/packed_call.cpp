#include "python/packed_call.hpp"

#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <string>
#include <utility>

namespace lkv::python {
namespace {

constexpr lkv_dtype kUnknownDtype = -1;

struct DlpackType {
  DLDataType type;
  lkv_dtype dtype;
};

constexpr auto kDlpackTypes = std::to_array<DlpackType>({
    {{kDLBfloat, 16, 1}, LKV_BFLOAT16},
    {{kDLInt, 32, 1}, LKV_INT32},
    {{kDLUInt, 8, 1}, LKV_UINT8},
    {{kDLFloat, 32, 1}, LKV_FLOAT32},
    {{kDLFloat, 16, 1}, LKV_FLOAT16},
    {{kDLInt, 64, 1}, LKV_INT64},
    {{kDLFloat8_e4m3fn, 8, 1}, LKV_FLOAT8_E4M3},
    {{kDLFloat8_e8m0fnu, 8, 1}, LKV_FLOAT8_E8M0},
    {{kDLFloat4_e2m1fn, 4, 2}, LKV_FLOAT4_E2M1X2},
    {{kDLFloat, 64, 1}, LKV_FLOAT64},
    {{kDLFloat8_e5m2, 8, 1}, LKV_FLOAT8_E5M2},
    {{kDLFloat8_e4m3fnuz, 8, 1}, LKV_FLOAT8_E4M3_FNUZ},
    {{kDLBool, 8, 1}, LKV_BOOL},
    {{kDLInt, 8, 1}, LKV_INT8},
    {{kDLInt, 16, 1}, LKV_INT16},
    {{kDLUInt, 16, 1}, LKV_UINT16},
    {{kDLUInt, 32, 1}, LKV_UINT32},
    {{kDLUInt, 64, 1}, LKV_UINT64},
});

lkv_dtype dtype_of(DLDataType type) {
  for (const DlpackType& known : kDlpackTypes) {
    if (known.type.code == type.code && known.type.bits == type.bits && known.type.lanes == type.lanes) {
      return known.dtype;
    }
  }
  return kUnknownDtype;
}

lkv_device device_of(const char* name, DLDevice device) {
  const DLDeviceType type = device.device_type;
  if (type == kDLCPU || type == kDLCUDAHost || type == kDLROCMHost) return {LKV_DEVICE_CPU, 0};
  if (type == kDLCUDA || type == kDLCUDAManaged) return {LKV_DEVICE_CUDA, device.device_id};
  if (type == kDLROCM) return {LKV_DEVICE_HIP, device.device_id};
  fail(LKV_ERROR_VALUE, name, " is on a device of DLPack type ", type,
       "; it must be on the CPU or a CUDA or ROCm device");
}

// A tensor of too many axes keeps their number, for the C ABI to refuse.
void describe(const char* name, const DLTensor& source, lkv_tensor& tensor) {
  tensor.data = static_cast<char*>(source.data) + source.byte_offset;
  tensor.device = device_of(name, source.device);
  tensor.dtype = dtype_of(source.dtype);
  tensor.ndim = source.ndim;
  int64_t packed = 1;
  for (int axis = std::min<int>(source.ndim, LKV_MAX_DIMS) - 1; axis >= 0; --axis) {
    tensor.shape[axis] = source.shape[axis];
    tensor.strides[axis] = source.strides != nullptr ? source.strides[axis] : packed;
    packed *= source.shape[axis];
  }
}

std::string_view contents_of(const TVMFFIAny& string_or_bytes) {
  const TVMFFIByteArray& bytes = *TVMFFIBytesGetByteArrayPtr(string_or_bytes.v_obj);
  return {bytes.data, bytes.size};
}

bool is_number(const TVMFFIAny& value) { return value.type_index == kTVMFFIFloat || value.type_index == kTVMFFIInt; }

std::string words_for(const TVMFFIAny& value) {
  switch (value.type_index) {
    case kTVMFFINone:
      return "None";
    case kTVMFFIBool:
      return value.v_int64 != 0 ? "True" : "False";
    case kTVMFFIInt:
      return text(value.v_int64);
    case kTVMFFIFloat:
      return text("the float ", value.v_float64);
    case kTVMFFITensor:
      return "an array";
    default:
      return "no number of 64 bits";
  }
}

const char* exception_for(lkv_status status) {
  if (status == LKV_ERROR_TYPE) return "TypeError";
  if (status == LKV_ERROR_VALUE) return "ValueError";
  return status == LKV_ERROR_UNSUPPORTED ? "NotImplementedError" : "RuntimeError";
}

// With no native backtrace, which is slow to make and tells the caller nothing.
int raise(const char* exception, const char* message) {
  const TVMFFIByteArray kind{exception, std::strlen(exception)};
  const TVMFFIByteArray text{message, std::strlen(message)};
  const TVMFFIByteArray backtrace{"", 0};
  TVMFFIObjectHandle error = nullptr;
  if (TVMFFIErrorCreate(&kind, &text, &backtrace, &error) == 0) {
    TVMFFIErrorSetRaised(error);
    TVMFFIObjectDecRef(error);
  }
  return -1;
}

struct AllNamed : std::exception {};

}  // namespace

std::string PackedCall::parameters_of(void (*function)(PackedCall&)) {
  std::string names;
  PackedCall call({}, nullptr);
  call.names_ = &names;
  try {
    function(call);
  } catch (const AllNamed&) {
    return names;
  }
  fail(LKV_ERROR_TYPE, "a function of the binding never ends its arguments");
}

void PackedCall::end_of_arguments() const {
  if (names_ != nullptr) throw AllNamed();
}

void PackedCall::convert(const char* name, const TVMFFIAny& value, lkv_tensor& field) {
  if (value.type_index == kTVMFFITensor) {
    describe(name, *TVMFFITensorGetDLTensorPtr(value.v_obj), field);
  } else if (value.type_index == kTVMFFIBytes && contents_of(value).size() == sizeof field) {
    std::memcpy(&field, contents_of(value).data(), sizeof field);
  } else if (value.type_index == kTVMFFIStr) {
    const bool is_about_the_device = contents_of(value).starts_with("is on ");
    fail(is_about_the_device ? LKV_ERROR_VALUE : LKV_ERROR_TYPE, name, " ", contents_of(value));
  } else {
    fail(LKV_ERROR_TYPE, name, " is ", words_for(value), "; it must be an array");
  }
}

lkv_tensor PackedCall::tensor(const char* name) {
  lkv_tensor tensor{};
  read(name, tensor);
  return tensor;
}

std::vector<lkv_tensor> PackedCall::tensors(const char* name) {
  std::vector<lkv_tensor> all(small_integer(name));
  const std::string each = text("one of ", name);
  for (size_t i = 0; i < all.size() && names_ == nullptr; ++i) read(each.c_str(), all[i]);
  return all;
}

TVMFFIObjectHandle PackedCall::function(const char* name) {
  const TVMFFIAny& value = next(name);
  if (value.type_index != kTVMFFIFunction) fail(LKV_ERROR_TYPE, name, " must be a function");
  TVMFFIObjectIncRef(value.v_obj);
  return value.v_obj;
}

void PackedCall::scale(const char* name, lkv_tensor& as_tensor, float& as_value) {
  if (!is_number(peek())) {
    read(name, as_tensor);
    return;
  }
  as_value = number(name);
  // The C ABI would take a zero for "not given".
  if (as_value == 0) fail(LKV_ERROR_VALUE, name, " is 0 in float32; it must be finite and not zero");
}

float PackedCall::number(const char* name) {
  const TVMFFIAny& value = next(name);
  if (names_ != nullptr) return 1;
  if (!is_number(value)) fail(LKV_ERROR_TYPE, name, " is ", words_for(value), "; it must be a float");
  const double wide = value.type_index == kTVMFFIFloat ? value.v_float64 : static_cast<double>(value.v_int64);
  if (std::abs(wide) > std::numeric_limits<float>::max()) {
    fail(LKV_ERROR_VALUE, name, " is ", wide, "; it must be finite in float32");
  }
  return static_cast<float>(wide);
}

int64_t PackedCall::integer(const char* name) {
  const TVMFFIAny& value = next(name);
  if (names_ != nullptr) return 1;
  if (value.type_index != kTVMFFIInt) fail(LKV_ERROR_TYPE, name, " is ", words_for(value), "; it must be an integer");
  return value.v_int64;
}

int32_t PackedCall::small_integer(const char* name) {
  const int64_t value = integer(name);
  if (!std::in_range<int32_t>(value)) fail(LKV_ERROR_VALUE, name, " is ", value, "; it must fit in 32 bits");
  return static_cast<int32_t>(value);
}

void* PackedCall::stream(lkv_device device) {
  end_of_arguments();
  if (!done() && peek().type_index != kTVMFFINone) {
    return reinterpret_cast<void*>(integer("stream"));  // NOLINT(performance-no-int-to-ptr): a handle
  }
  if (!done()) next("stream");
  if (device.type == LKV_DEVICE_CPU) return nullptr;
  return TVMFFIEnvGetStream(device.type == LKV_DEVICE_HIP ? kDLROCM : kDLCUDA, device.index);
}

void PackedCall::give(int64_t value) {
  result_->type_index = kTVMFFIInt;
  result_->v_int64 = value;
}

void PackedCall::give(std::string_view text) {
  const TVMFFIByteArray array{text.data(), text.size()};
  if (TVMFFIStringFromByteArray(&array, result_) != 0) throw std::bad_alloc();
}

void PackedCall::give_bytes(std::string_view bytes) {
  const TVMFFIByteArray array{bytes.data(), bytes.size()};
  if (TVMFFIBytesFromByteArray(&array, result_) != 0) throw std::bad_alloc();
}

void check(lkv_status status) {
  if (status != LKV_OK) throw Failure(status, lkv_last_error());
}

int serve(void (*function)(PackedCall&), const TVMFFIAny* arguments, int32_t count, TVMFFIAny* result) noexcept {
  try {
    PackedCall call({arguments, static_cast<size_t>(count)}, result);
    function(call);
    return 0;
  } catch (const Failure& failure) {
    return raise(exception_for(failure.status()), failure.what());
  } catch (const std::exception& error) {
    return raise("RuntimeError", error.what());
  }
}

}  // namespace lkv::python
