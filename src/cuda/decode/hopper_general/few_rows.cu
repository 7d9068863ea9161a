#include "cuda/decode/hopper_general/products.cuh"

namespace lkv::cuda::general {

template void launch_on_hopper<kFewRows>(const Arguments&, const DeviceInfo&, cudaStream_t);

}  // namespace lkv::cuda::general
