#include "cuda/decode/hopper_narrow/kernel.cuh"

template void lkv::cuda::narrow::launch<lkv::cuda::Bf16>(const Call&, const DeviceInfo&, cudaStream_t);
