#include "cuda/decode/hopper_narrow/kernel.cuh"

template void lkv::cuda::narrow::launch<lkv::Format::kMxfp4>(const gpu::Call&, const DeviceInfo&, cudaStream_t);
