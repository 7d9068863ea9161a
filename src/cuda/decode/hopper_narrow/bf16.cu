#include "cuda/decode/hopper_narrow/kernel.cuh"

template void lkv::cuda::narrow::launch<lkv::Format::kBf16>(const gpu::Call&, const DeviceInfo&, cudaStream_t);
