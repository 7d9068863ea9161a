// A warp's matrix instructions. An 8 x 8 matrix of 16-bit values is one register: lane l has columns 2 (l % 4) and
// 2 (l % 4) + 1 of row l / 4. To load or store, lane 8 i + r gives the address of the 16 bytes of row r of matrix i.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#warp-level-matrix-instructions
#pragma once

#include <cstdint>

#include "cuda/ptx/operands.cuh"

namespace lkv::ptx {

__device__ __forceinline__ uint32_t transposed(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

#define LKV_LDMATRIX(TRANS)                                                                                            \
  static_assert(Count == 1 || Count == 2 || Count == 4);                                                               \
  if constexpr (Count == 1) {                                                                                          \
    asm volatile("ldmatrix.sync.aligned.m8n8.x1" TRANS ".shared.b16 {%0}, [%1];" : "=r"(r[0]) : "r"(from) : "memory"); \
  } else if constexpr (Count == 2) {                                                                                   \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" TRANS ".shared.b16 {%0,%1}, [%2];"                                    \
                 : "=r"(r[0]), "=r"(r[1])                                                                              \
                 : "r"(from)                                                                                           \
                 : "memory");                                                                                          \
  } else {                                                                                                             \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" TRANS ".shared.b16 {%0,%1,%2,%3}, [%4];"                              \
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                                                      \
                 : "r"(from)                                                                                           \
                 : "memory");                                                                                          \
  }

#define LKV_STMATRIX(TRANS)                                                                                         \
  static_assert(Count == 1 || Count == 2 || Count == 4);                                                            \
  if constexpr (Count == 1) {                                                                                       \
    asm volatile("stmatrix.sync.aligned.m8n8.x1" TRANS ".shared.b16 [%0], {%1};" ::"r"(to), "r"(r[0]) : "memory");  \
  } else if constexpr (Count == 2) {                                                                                \
    asm volatile("stmatrix.sync.aligned.m8n8.x2" TRANS ".shared.b16 [%0], {%1,%2};" ::"r"(to), "r"(r[0]), "r"(r[1]) \
                 : "memory");                                                                                       \
  } else {                                                                                                          \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" TRANS ".shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(to), "r"(r[0]),     \
                 "r"(r[1]), "r"(r[2]), "r"(r[3])                                                                    \
                 : "memory");                                                                                       \
  }

template <int Count>
__device__ __forceinline__ void ldmatrix(uint32_t (&r)[Count], uint32_t from) {
  LKV_LDMATRIX("")
}
template <int Count>
__device__ __forceinline__ void ldmatrix_transposed(uint32_t (&r)[Count], uint32_t from) {
  LKV_LDMATRIX(".trans")
}

// These two need sm_90.
template <int Count>
__device__ __forceinline__ void stmatrix(uint32_t to, const uint32_t (&r)[Count]) {
  LKV_STMATRIX("")
}
template <int Count>
__device__ __forceinline__ void stmatrix_transposed(uint32_t to, const uint32_t (&r)[Count]) {
  LKV_STMATRIX(".trans")
}
#undef LKV_LDMATRIX
#undef LKV_STMATRIX

// d[16 x 8] += a[16 x 16] b[16 x 8]. With g = lane / 4 and c = lane % 4:
//   a[i] is row g + 8 (i % 2), k = 8 (i / 2) + 2 c and the next;  b[i] is column g, k = 8 i + 2 c and the next;
//   d[i] is row g + 8 (i / 2), column 2 c + i % 2.
template <Element Type>
__device__ __forceinline__ void mma(float (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  if constexpr (Type == Element::kF16) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
}

// d[16 x 8] += a[16 x 8] b[8 x 8], of floats whose low 13 bits are ignored. `upper` is row g and `lower` row g + 8; in
// these and in `b`, x is k = c and y is k = c + 4.
__device__ __forceinline__ void mma_tf32(float (&d)[4], float2 upper, float2 lower, float2 b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(__float_as_uint(upper.x)), "r"(__float_as_uint(lower.x)), "r"(__float_as_uint(upper.y)),
        "r"(__float_as_uint(lower.y)), "r"(__float_as_uint(b.x)), "r"(__float_as_uint(b.y)));
}

}  // namespace lkv::ptx
