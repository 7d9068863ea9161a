// Sums over a block's threads.
#pragma once

#include "hip/index/arguments.hpp"
#include "hip/wave.cuh"

namespace lkv::hip {

constexpr int kListWaves = kListThreads / Wave::kLanes;

// It lies in LDS. All threads of the block call its functions, which hold barriers.
class ThreadSums {
 public:
  struct Sums {
    int64_t before;  // of the threads before this one
    int64_t total;
  };

  __device__ Sums of(int64_t value) {
    const int64_t through = sum_through_lane(value);
    if (Wave::lane() == Wave::kLanes - 1) of_wave_[Wave::index()] = through;
    sync_block();
    Sums sums{through - value, 0};
    LKV_KEEP_ROLLED
    for (int wave = 0; wave < kListWaves; ++wave) {
      if (wave == Wave::index()) sums.before += sums.total;
      sums.total += of_wave_[wave];
    }
    sync_block();
    return sums;
  }

  __device__ bool any(bool condition) { return uniform(static_cast<int>(of(condition).total)) != 0; }

 private:
  int64_t of_wave_[kListWaves];
};

}  // namespace lkv::hip
