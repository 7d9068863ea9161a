#include "cuda/tensor_map.hpp"

#include "core/error.hpp"
#include "cuda/device.hpp"

namespace lkv::cuda {
namespace {

constexpr size_t kMaxRank = 5;

CUtensorMapDataType type_of(int element_bytes) {
  if (element_bytes == 1) return CU_TENSOR_MAP_DATA_TYPE_UINT8;
  if (element_bytes == 2) return CU_TENSOR_MAP_DATA_TYPE_UINT16;
  return element_bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32 : CU_TENSOR_MAP_DATA_TYPE_UINT64;
}

CUtensorMapSwizzle mode_of(ptx::Swizzle swizzle) {
  if (swizzle == ptx::Swizzle::k32) return CU_TENSOR_MAP_SWIZZLE_32B;
  if (swizzle == ptx::Swizzle::k64) return CU_TENSOR_MAP_SWIZZLE_64B;
  return swizzle == ptx::Swizzle::k128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE;
}

}  // namespace

CUtensorMap tensor_map(const void* base, int element_bytes, std::initializer_list<TensorAxis> axes,
                       ptx::Swizzle swizzle, CUtensorMapL2promotion promotion) {
  static const auto encode =
      reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(driver_function("cuTensorMapEncodeTiled"));
  cuuint64_t sizes[kMaxRank] = {};
  cuuint64_t strides[kMaxRank] = {};
  cuuint32_t box[kMaxRank] = {};
  const cuuint32_t steps[kMaxRank] = {1, 1, 1, 1, 1};
  for (size_t i = 0; i < min(axes.size(), kMaxRank); ++i) {
    const TensorAxis& axis = axes.begin()[i];
    sizes[i] = axis.size;
    strides[i] = axis.stride;
    box[i] = axis.box;
  }

  CUtensorMap map;
  const CUresult result = encode(&map, type_of(element_bytes), static_cast<cuuint32_t>(axes.size()),
                                 const_cast<void*>(base), sizes, strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                 mode_of(swizzle), promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return map;
  std::string shape;
  for (const TensorAxis& axis : axes) shape += text(" (", axis.size, ", ", axis.stride, ", ", axis.box, ")");
  fail(LKV_ERROR_DEVICE, "CUDA refused, with error ", result, ", a tensor map at ", base,
       " whose axes have (size, stride, box)", shape);
}

}  // namespace lkv::cuda
