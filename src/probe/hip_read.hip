// Kernels that pull bytes through an AMD GPU's memory system and do nothing else.
#include "probe/hip_read.hpp"

namespace lkv::hip {

template <int Loads>
__device__ __forceinline__ void read_chunks(const ReadArguments& call) {
  using Words = Vector<uint32_t, 4>;
  const auto* vectors = static_cast<const Words*>(call.data);
  const size_t threads = hidden_arguments()->group_size[0];
  const size_t chunk = threads * Loads;
  const size_t step = hidden_arguments()->block_count[0] * chunk;
  for (size_t first = block_index() * chunk + thread_index(); first < call.vectors; first += step) {
    Words loaded[Loads] = {};
#pragma unroll
    for (int load = 0; load < Loads; ++load) {
      const size_t index = first + threads * load;
      if (index < call.vectors) loaded[load] = __builtin_nontemporal_load(vectors + index);
    }
    // No instruction comes of this, but the compiler must keep the loads.
#pragma unroll
    for (const Words& words : loaded) asm volatile("" ::"v"(words));
  }
}

LKV_KERNEL(1024) lkv_read_4(const ReadArguments call) { read_chunks<4>(call); }
LKV_KERNEL(1024) lkv_read_8(const ReadArguments call) { read_chunks<8>(call); }

}  // namespace lkv::hip
