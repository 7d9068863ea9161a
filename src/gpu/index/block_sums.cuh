// Sums over a block's threads.
//
// The selection is templated on a Block, which is a Wave (see gpu/wave.cuh) with these static members besides:
//
//   kThreads, thread()          the block's size, and the thread in it
//   sync()                      a barrier
//   reduce_add(int)             over the wave
//   sum_through_lane(int)       over this lane and those below it
//   count(counts, i, end)       adds 1 to counts[i] in shared memory if i < end. Otherwise it may spoil counts[end]
//   any(sums, condition)        whether it holds for any thread. It ends with a barrier, and may use the BlockSums
//   max_of_halves(a, b)         of the 16-bit halves of two uint32_t
//   count_bits, lowest_bit      of a uint32_t
#pragma once

#include "gpu/wave.cuh"

namespace lkv::gpu {

// It lies in shared memory. All threads of the block call its functions, which hold a barrier. Another barrier must
// come between two calls.
template <class Block>
class BlockSums {
 public:
  struct Sums {
    int before;
    int total;
  };

  // `before` is of the waves before this one. The last lane gives its wave's value.
  __device__ Sums of_waves(int value) {
    if (Block::lane() == Block::kLanes - 1) of_wave_[Block::index()] = value;
    Block::sync();
    const int other = Block::lane() < kWaves ? of_wave_[Block::lane()] : 0;
    return {Block::reduce_add(Block::lane() < Block::index() ? other : 0), Block::reduce_add(other)};
  }

  // `before` is of the threads before this one.
  __device__ Sums of_threads(int value) {
    const int through = Block::sum_through_lane(value);
    const Sums waves = of_waves(through);
    return {waves.before + through - value, waves.total};
  }

  // Of all the threads' values.
  __device__ uint32_t largest(uint32_t value) {
    value = Block::reduce_max(value);
    if (Block::lane() == 0) of_wave_[Block::index()] = static_cast<int32_t>(value);
    Block::sync();
    return Block::reduce_max(of_wave_[Block::lane() % kWaves]);
  }

 private:
  static constexpr int kWaves = Block::kThreads / Block::kLanes;
  static_assert(kWaves <= Block::kLanes);

  int32_t of_wave_[kWaves];
};

}  // namespace lkv::gpu
