// The kernels of `merge`.
#include "gpu/merge.cuh"
#include "hip/ops/arguments.hpp"
#include "hip/wave.cuh"

namespace lkv::hip {

template <Scalar Type>
__device__ __forceinline__ void merge_rows(const gpu::MergeArguments& call) {
  constexpr int kPartsInFlight = 4;
  gpu::merge<Wave, Type, kPartsInFlight>(call.shape, call.table != nullptr ? call.table : call.list.part, call.result);
}

LKV_KERNEL(kMaxRowThreads) lkv_merge_bf16(gpu::MergeArguments) {
  merge_rows<Scalar::kBf16>(argument_in_place<gpu::MergeArguments>());
}

LKV_KERNEL(kMaxRowThreads) lkv_merge_fp16(gpu::MergeArguments) {
  merge_rows<Scalar::kFp16>(argument_in_place<gpu::MergeArguments>());
}

LKV_KERNEL(kMaxRowThreads) lkv_merge_fp32(gpu::MergeArguments) {
  merge_rows<Scalar::kFp32>(argument_in_place<gpu::MergeArguments>());
}

LKV_KERNEL(gpu::kListedParts) lkv_write_list(const ListArguments call) {
  call.table[thread_index()] = call.list.part[thread_index()];
}

}  // namespace lkv::hip
