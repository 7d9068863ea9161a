#include "cuda/decode/hopper_wide/kernel.cuh"

template void lkv::cuda::wide::launch<lkv::Format::kBf16>(const gpu::Call&, const DeviceInfo&, cudaStream_t);
