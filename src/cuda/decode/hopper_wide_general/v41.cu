#include "cuda/decode/hopper_wide_general/kernel.cuh"

template void lkv::cuda::wide::launch_formats<lkv::Format::kFp8DsV41, lkv::Format::kNvfp4DsV41>(
    const general::Arguments&, const DeviceInfo&, cudaStream_t);
