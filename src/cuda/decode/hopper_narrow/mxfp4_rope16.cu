#include "cuda/decode/hopper_narrow/kernel.cuh"

template void lkv::cuda::narrow::launch<lkv::cuda::Mxfp4Rope16>(const Call&, const DeviceInfo&, cudaStream_t);
