#include "cuda/decode/portable/kernel.cuh"
#include "cuda/dequant/dispatch.hpp"

namespace lkv::cuda::portable {

void launch(const Call& call, const DeviceInfo& device, cudaStream_t stream) {
  with_format(call.problem.cache.format,
              [&](auto format) { launch_format<decltype(format)::value>(call, device, stream); });
}

}  // namespace lkv::cuda::portable
