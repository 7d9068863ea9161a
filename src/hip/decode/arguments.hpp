// What the host and the decode kernels agree on.
#pragma once

#include <cstdint>

#include "core/schedule/combine_tasks.hpp"
#include "gpu/call.hpp"
#include "hip/isa/target.hpp"

namespace lkv::hip {

// A block has a wave on each of a compute unit's four SIMDs.
constexpr int kBlockWaves = 4;
constexpr int kBlockThreads = 64 * kBlockWaves;

// The query rows of one wave: a side of the matrix cores' tile.
constexpr int kWaveRows = 16;

// The tokens that a wave loads at a time, and those that it multiplies at a time. gfx942's LDS has room for 32 rows.
LKV_SHARED constexpr int wave_tokens(Target target) { return target == Target::kGfx950 ? 32 : 8; }
LKV_SHARED constexpr int step_tokens(Target target) { return target == Target::kGfx950 ? 32 : 16; }

// In place of counters, a workspace begins with each block's combine tasks.
constexpr int kMaxBlocks = gpu::kCounterBytes / sizeof(CombineTasks);

struct DecodeArguments {
  gpu::Call call;
  // The waves of a team take different query rows over the same tokens, and different teams different tokens.
  int32_t team_waves = 1;
  // An fp16 query over a quantized cache is the sum of two bf16 terms, so a wave then has half as many rows.
  bool splits_query = false;

  [[nodiscard]] LKV_SHARED int32_t wave_rows() const { return splits_query ? kWaveRows / 2 : kWaveRows; }
  [[nodiscard]] LKV_SHARED CombineTasks* combine_tasks() const {
    return reinterpret_cast<CombineTasks*>(call.counters);
  }
  [[nodiscard]] LKV_SHARED gpu::PartialLayout partial_layout() const {
    return {call.schedule.block_rows, call.problem.cache.latent_dim / gpu::kPacketColumns};
  }
};

}  // namespace lkv::hip
