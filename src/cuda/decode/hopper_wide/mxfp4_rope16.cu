#include "cuda/decode/hopper_wide/kernel.cuh"

template void lkv::cuda::wide::launch<lkv::Format::kMxfp4Rope16>(const gpu::Call&, const DeviceInfo&, cudaStream_t);
