// Arithmetic and conversions. Packed values travel as bit patterns, the first value in the low bits.
#pragma once

#include <cstdint>

#include "core/format/codec.hpp"

namespace lkv::ptx {

// Unlike __byte_perm, this keeps bit 3 of each selector nibble, which replaces the byte by copies of its top bit.
__device__ __forceinline__ uint32_t prmt(uint32_t a, uint32_t b, uint32_t selector) {
  uint32_t r;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(selector));
  return r;
}

// a where the mask is set, and b elsewhere. Written in C++, it would be merged with later masks into more instructions.
__device__ __forceinline__ uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(a) : "r"(b), "r"(mask));
  return a;
}

// These three are approximate, and flush subnormal inputs and results to zero.
__device__ __forceinline__ float ex2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ __forceinline__ float lg2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ __forceinline__ float rcp(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// ---- f16x2

__device__ __forceinline__ uint32_t f16x2_from_floats(float low, float high) {
  uint32_t r;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
  return r;
}
__device__ __forceinline__ float2 floats_from_f16x2(uint32_t x) {
  float2 r;
  asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }" : "=f"(r.x), "=f"(r.y) : "r"(x));
  return r;
}
__device__ __forceinline__ uint32_t fma_f16x2(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
__device__ __forceinline__ uint32_t mul_f16x2(uint32_t a, uint32_t b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
// x >> 16 on the multiply pipe, with anything in the upper half of the result. x's upper half must not be NaN.
__device__ __forceinline__ uint32_t upper_f16(uint32_t x) {
  asm("{ .reg .b16 l, h; .reg .b32 t; mov.b32 {l, h}, %0; mov.b32 t, {h, h}; abs.f16x2 %0, t; }" : "+r"(x));
  return x;
}

// ---- bf16x2

__device__ __forceinline__ uint32_t bf16x2_from_floats(float low, float high) {
  uint32_t r;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
  return r;
}
__device__ __forceinline__ float2 floats_from_bf16x2(uint32_t x) {
  return {__uint_as_float(x << 16), __uint_as_float(x & 0xffff0000U)};
}
__device__ __forceinline__ uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
// Before sm_90, fma is bf16's only arithmetic.
__device__ __forceinline__ uint32_t mul_bf16x2(uint32_t a, uint32_t b) {
#if __CUDA_ARCH__ >= 900
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#else
  return fma_bf16x2(a, b, 0x80008000U);
#endif
}

// ---- e4m3. A pair is the low 16 bits of its word.

// Saturates at 448.
__device__ __forceinline__ uint32_t e4m3x2_from_floats(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t r;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(r) : "f"(high), "f"(low));
  return r;
#else
  return to_e4m3(low) | uint32_t{to_e4m3(high)} << 8;
#endif
}

// Whether the next two take one instruction for a pair, rather than seven.
__device__ __forceinline__ bool converts_e4m3() {
#if __CUDA_ARCH__ >= 890
  return true;
#else
  return false;
#endif
}

__device__ __forceinline__ uint32_t f16x2_from_e4m3x2(uint32_t x) {
#if __CUDA_ARCH__ >= 890
  uint32_t r;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(r) : "h"(static_cast<uint16_t>(x)));
  return r;
#else
  // Moved into an fp16's fields, a code is 2^-8 times its value. Only NaN's magnitude carries into the top exponent
  // bit.
  const uint32_t spread = prmt(x, 0, 0x1404);
  const uint32_t magnitude = (spread >> 1) & 0x3f803f80U;
  const uint32_t nan = (magnitude + 0x00800080U) & 0x40004000U;
  return mul_f16x2(magnitude | nan | (spread & 0x80008000U), 0x5c005c00U);
#endif
}

// Bytes 0 and 1 go to x, bytes 2 and 3 to y.
__device__ __forceinline__ uint2 f16x4_from_e4m3x4(uint32_t x) {
#if __CUDA_ARCH__ >= 890
  uint2 r;
  asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.rn.f16x2.e4m3x2 %0, l; cvt.rn.f16x2.e4m3x2 %1, h; }"
      : "=r"(r.x), "=r"(r.y)
      : "r"(x));
  return r;
#else
  return {f16x2_from_e4m3x2(x), f16x2_from_e4m3x2(x >> 16)};
#endif
}

}  // namespace lkv::ptx
