// The kernels that write and read whole rows of a cache.
#include "gpu/append.cuh"
#include "gpu/dequantize.cuh"
#include "hip/ops/arguments.hpp"
#include "hip/wave.cuh"

namespace lkv::hip {

LKV_KERNEL(256) append_rows(const AppendArguments call) { gpu::append<Wave>(call.job, call.segments); }

LKV_KERNEL(256) dequantize_rows(const DequantizeArguments call) {
  gpu::dequantize<Wave>(call.job, call.segments);
}

}  // namespace lkv::hip
