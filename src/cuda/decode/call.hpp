// What every decode kernel is given.
#pragma once

#include <cstdint>

#include "core/plain_schedule.hpp"
#include "core/problem.hpp"
#include "core/schedule.hpp"

namespace lkv::cuda {

// Results travel in packets of eight neighbouring columns of one row.
constexpr int kPacketColumns = 8;

// A piece's partial result: normalized rows in fp16, each packet with an exponent of its own, and each row's log-sum.
// That is half the traffic of fp32 at the same range.
struct PartialLayout {
  int32_t rows = 0;
  int32_t row_packets = 0;

  [[nodiscard]] LKV_SHARED int32_t exponents() const { return rows * row_packets * 16; }
  [[nodiscard]] LKV_SHARED int32_t log_sums() const { return rows * row_packets * 17; }
  [[nodiscard]] LKV_SHARED int32_t bytes() const { return ceil_div(log_sums() + rows * 4, 128) * 128; }
};

// Counters lie a cache line apart, one for each block.
constexpr int kCounterStride = 32;

// What the planning needs first comes first.
struct Call {
  const int32_t* row_lengths = nullptr;  // of a plain call with a block table
  int32_t row_tokens = 0;                // that a row of that table has room for
  bool plain = false;                    // see is_plain
  Schedule schedule;
  EvenDivision even;
  Problem problem;
  Divider by_heads;
  Divider by_page_size;
  Divider by_entry_tokens;
  int32_t entry_tokens = 1;  // that one entry of the table stands for
  uint32_t* counters = nullptr;
  uint8_t* partials = nullptr;
  const uint8_t* scales_end = nullptr;  // just past the last block scale
};

}  // namespace lkv::cuda
