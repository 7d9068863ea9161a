// Kernels that pull bytes through the GPU's memory system and do nothing else.
#include <cuda_runtime.h>

#include <array>

#include "probe.h"

namespace {

// Never read. A store that depends on every load keeps the compiler from dropping them.
__device__ uint32_t witness;
constexpr uint32_t kUnlikelyChecksum = 0x6C6B7621;

template <int kLoads>
__global__ void read_chunks(const uint4* __restrict__ vectors, size_t count) {
  const size_t chunk = size_t{blockDim.x} * kLoads;
  uint32_t checksum = 0;
  for (size_t first = (blockIdx.x * chunk) + threadIdx.x; first < count; first += gridDim.x * chunk) {
    uint4 loaded[kLoads] = {};  // NOLINT(modernize-avoid-c-arrays): std::array is not for device code
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const size_t index = first + (size_t{blockDim.x} * load);
      if (index < count) loaded[load] = __ldcs(vectors + index);
    }
#pragma unroll
    for (const uint4& vector : loaded) checksum ^= vector.x ^ vector.y ^ vector.z ^ vector.w;
  }
  if (checksum == kUnlikelyChecksum) witness = checksum;
}

struct Variant {
  void (*kernel)(const uint4*, size_t);
  unsigned loads;  // in flight for each thread
  unsigned threads;
  unsigned blocks_per_multiprocessor;  // 0: a block for each chunk
};

template <int kLoads>
Variant variant_of(unsigned threads, unsigned blocks_per_multiprocessor) noexcept {
  return {read_chunks<kLoads>, kLoads, threads, blocks_per_multiprocessor};
}

const std::array kVariants = {variant_of<4>(1024, 2), variant_of<8>(512, 1), variant_of<4>(256, 0),
                              variant_of<8>(512, 0)};

}  // namespace

int lkv_probe_cuda_read_variants() { return static_cast<int>(kVariants.size()); }

const char* lkv_probe_cuda_read(int variant, const void* data, size_t bytes, int multiprocessors, void* stream) {
  const Variant& chosen = kVariants[static_cast<size_t>(variant) % kVariants.size()];
  const size_t count = bytes / sizeof(uint4);
  const size_t chunk = size_t{chosen.threads} * chosen.loads;
  const unsigned blocks = chosen.blocks_per_multiprocessor != 0
                              ? chosen.blocks_per_multiprocessor * static_cast<unsigned>(multiprocessors)
                              : static_cast<unsigned>((count + chunk - 1) / chunk);
  chosen.kernel<<<blocks, chosen.threads, 0, static_cast<cudaStream_t>(stream)>>>(static_cast<const uint4*>(data),
                                                                                  count);
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}
