// Split-KV's combine, in a kernel of its own. Only a kernel's end is known to make one die's writes visible to another.
#include "gpu/combine.cuh"
#include "gpu/idle_rows.cuh"
#include "hip/decode/arguments.hpp"
#include "hip/wave.cuh"

namespace lkv::hip {

// Each block merges the slices of the decode kernel's block of the same number.
LKV_KERNEL(kBlockThreads) lkv_combine(DecodeLaunch) {
  const auto& [of_cache, schedule] = argument_in_place<DecodeLaunch>();
  const DecodeArguments& arguments = of_cache[0];
  const gpu::Call& call = arguments.call;
  const CombineTasks& tasks = arguments.combine_tasks()[block_index()];
  LKV_KEEP_ROLLED
  for (int i = 0; i < tasks.count; ++i) {
    for (CombineTask task = tasks.of[i];; task.move_inward(call.problem, schedule)) {
      gpu::combine_slices<Wave, kBlockThreads>(call, arguments.partial_layout(), task.item, task.split,
                                               task.split.index, task.split.index + task.slices, thread_index(),
                                               [] { return true; });
      if (task.inner_passes == 0) break;
    }
  }
  if (Wave::index() == kBlockWaves - 1) gpu::fill_idle_rows<Wave>(call, schedule);
}

}  // namespace lkv::hip
