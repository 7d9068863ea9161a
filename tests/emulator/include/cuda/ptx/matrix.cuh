// Stands in for src/cuda/ptx/matrix.cuh.
#pragma once

#include <cstring>

#include "emulator/products.hpp"

namespace lkv::ptx {

namespace host {

// Lane l's register is word l of a row-major 8 x 8 matrix.
using Matrix = std::array<uint32_t, emulator::kLanes>;

inline Matrix transposed(const Matrix& matrix) {
  Matrix result;
  for (int lane = 0; lane < emulator::kLanes; ++lane) {
    const int word = lane % 4 * 8 + lane / 8;
    const int shift = lane / 4 % 2 * 16;
    result[lane] = ((matrix[word] >> shift) & 0xffff) | (matrix[word + 4] >> shift) << 16;
  }
  return result;
}

template <class Register>
struct RowAccess {
  Register* registers;
  uint32_t address;
};

template <bool Transposed, int Count>
void ldmatrix(uint32_t (&r)[Count], uint32_t from, emulator::Site at) {
  RowAccess<uint32_t> mine{r, from};
  emulator::with_whole_warp(mine, at, [](const auto& lanes, emulator::Site site) {
    for (int i = 0; i < Count; ++i) {
      Matrix matrix;
      for (int row = 0; row < 8; ++row) {
        std::memcpy(&matrix[4 * row], emulator::shared_at(lanes[8 * i + row]->address, 16, 16, site), 16);
      }
      if (Transposed) matrix = transposed(matrix);
      for (int lane = 0; lane < emulator::kLanes; ++lane) lanes[lane]->registers[i] = matrix[lane];
    }
  });
}

template <bool Transposed, int Count>
void stmatrix(uint32_t to, const uint32_t (&r)[Count], emulator::Site at) {
  emulator::require_capability(90, at);
  RowAccess<const uint32_t> mine{r, to};
  emulator::with_whole_warp(mine, at, [](const auto& lanes, emulator::Site site) {
    for (int i = 0; i < Count; ++i) {
      Matrix matrix;
      for (int lane = 0; lane < emulator::kLanes; ++lane) matrix[lane] = lanes[lane]->registers[i];
      if (Transposed) matrix = transposed(matrix);
      for (int row = 0; row < 8; ++row) {
        std::memcpy(emulator::shared_at(lanes[8 * i + row]->address, 16, 16, site), &matrix[4 * row], 16);
      }
    }
  });
}

}  // namespace host

template <int Count>
void ldmatrix(uint32_t (&r)[Count], uint32_t from, emulator::Site at = {}) {
  host::ldmatrix<false>(r, from, at);
}
template <int Count>
void ldmatrix_transposed(uint32_t (&r)[Count], uint32_t from, emulator::Site at = {}) {
  host::ldmatrix<true>(r, from, at);
}
template <int Count>
void stmatrix(uint32_t to, const uint32_t (&r)[Count], emulator::Site at = {}) {
  host::stmatrix<false>(to, r, at);
}
template <int Count>
void stmatrix_transposed(uint32_t to, const uint32_t (&r)[Count], emulator::Site at = {}) {
  host::stmatrix<true>(to, r, at);
}

inline uint32_t transposed(uint32_t matrix, emulator::Site at = {}) {
  emulator::with_whole_warp(matrix, at, [](const auto& lanes, emulator::Site /*site*/) {
    host::Matrix whole;
    for (int lane = 0; lane < emulator::kLanes; ++lane) whole[lane] = *lanes[lane];
    whole = host::transposed(whole);
    for (int lane = 0; lane < emulator::kLanes; ++lane) *lanes[lane] = whole[lane];
  });
  return matrix;
}

template <Element Type>
void mma(float (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2], emulator::Site at = {}) {
  emulator::mma(Type, d, a, b, at);
}

inline void mma_tf32(float (&d)[4], float2 upper, float2 lower, float2 b, emulator::Site at = {}) {
  struct Fragments {
    float* sums;
    float2 rows[2];
    float2 column;
  } mine{d, {upper, lower}, b};
  emulator::with_whole_warp(mine, at, [](const auto& lanes, emulator::Site /*site*/) {
    const auto tf32 = [](float x) { return __uint_as_float(__float_as_uint(x) & 0xffffe000U); };
    for (int i = 0; i < 4 * emulator::kLanes; ++i) {
      const int lane = i / 4;
      for (int c = 0; c < 4; ++c) {
        const float2 row = lanes[lane / 4 * 4 + c]->rows[i / 2 % 2];
        const float2 column = lanes[(lane % 4 * 2 + i % 2) * 4 + c]->column;
        lanes[lane]->sums[i % 4] += tf32(row.x) * tf32(column.x) + tf32(row.y) * tf32(column.y);
      }
    }
  });
}

}  // namespace lkv::ptx
