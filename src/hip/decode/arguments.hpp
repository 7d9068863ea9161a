// What the host and the decode kernels agree on.
#pragma once

#include <cstdint>

#include "core/schedule/combine_tasks.hpp"
#include "core/schedule/trimmed_schedule.hpp"
#include "gpu/call.hpp"

namespace lkv::hip {

// A block has a wave on each of a compute unit's four SIMDs.
constexpr int kBlockWaves = 4;
constexpr int kBlockThreads = 64 * kBlockWaves;

// The query rows of one wave: a side of the matrix cores' tile.
constexpr int kWaveRows = 16;

// An fp16 query over a quantized cache is split into two bf16 terms, each of which takes a row of the tile.
LKV_SHARED int32_t rows_of_a_wave(bool splits_query) { return splits_query ? kWaveRows / 2 : kWaveRows; }

struct RoundShape {
  int wave_tokens;  // that a wave loads at a time
  int step_tokens;  // that it multiplies at a time
};
constexpr RoundShape kGfx950Round{32, 32};
constexpr RoundShape kGfx942Round{8, 16};  // its LDS has no room for a step in each wave

// In place of counters, a workspace begins with each block's combine tasks.
constexpr int kMaxBlocks = gpu::kCounterBytes / sizeof(CombineTasks);

// For one of the call's caches.
struct DecodeArguments {
  gpu::Call call;
  // A slot for each block. A work item with tokens in both caches leaves its result over the first one there.
  uint8_t* carries = nullptr;
  // The waves of a team take different query rows over the same tokens, and different teams different tokens.
  int32_t team_waves = 1;
  bool splits_query = false;

  [[nodiscard]] LKV_SHARED int32_t wave_rows() const { return rows_of_a_wave(splits_query); }
  [[nodiscard]] LKV_SHARED CombineTasks* combine_tasks() const {
    return reinterpret_cast<CombineTasks*>(call.counters);
  }
  [[nodiscard]] LKV_SHARED gpu::PartialLayout partial_layout() const {
    return {call.schedule.block_rows, call.problem.cache.latent_dim / gpu::kPacketColumns};
  }
};

struct DecodeLaunch {
  DecodeArguments of_cache[2];
  TrimmedSchedule schedule;

  [[nodiscard]] LKV_SHARED const Problem& problem() const { return of_cache[0].call.problem; }
};

}  // namespace lkv::hip
