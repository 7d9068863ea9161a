#include "cuda/decode/hopper_wide/kernel.cuh"

template void lkv::cuda::wide::launch<lkv::cuda::Fp8DsMla>(const Call&, const DeviceInfo&, cudaStream_t);
