// What a workspace holds: counters, then the partial results of split-KV.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/portable.hpp"

namespace lkv::gpu {

// The counters are zero between calls. The rest may hold anything.
constexpr size_t kCounterBytes = size_t{64} << 10;

// Each block has a counter, this many words from the next: a cache line.
constexpr int kCounterStride = 32;

// Results travel in packets of eight neighbouring columns of one row.
constexpr int kPacketColumns = 8;
constexpr int kMaxRowPackets = 512 / kPacketColumns;

// A work item's partial result: normalized rows in fp16, each packet with an exponent of its own, and each row's
// log-sum. That is half the traffic of fp32 at the same range.
struct PartialLayout {
  int32_t rows = 0;
  int32_t row_packets = 0;

  [[nodiscard]] LKV_SHARED int32_t exponents() const { return rows * row_packets * 16; }
  [[nodiscard]] LKV_SHARED int32_t log_sums() const { return rows * row_packets * 17; }
  [[nodiscard]] LKV_SHARED int32_t bytes() const { return ceil_div(log_sums() + rows * 4, 128) * 128; }
};

}  // namespace lkv::gpu
