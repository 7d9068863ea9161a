#include "cuda/decode/portable/kernel.cuh"

namespace lkv::cuda::portable {

void launch(const Call& call, const DeviceInfo& device, cudaStream_t stream) {
  with_format(call.problem.cache.format,
              [&]<class F>(std::type_identity<F>) { launch_format<F>(call, device, stream); });
}

}  // namespace lkv::cuda::portable
