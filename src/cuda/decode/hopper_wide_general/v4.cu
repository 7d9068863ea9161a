#include "cuda/decode/hopper_wide_general/kernel.cuh"

template void lkv::cuda::wide::launch_formats<lkv::Format::kFp8DsV4, lkv::Format::kFp8DsV4>(const general::Arguments&,
                                                                                            const DeviceInfo&,
                                                                                            cudaStream_t);
