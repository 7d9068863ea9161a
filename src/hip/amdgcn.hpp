// What device code needs from HIP's headers, so that clang alone can build it. Every .hip file gets this first.
#pragma once

#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))

#include <cmath>
#include <cstddef>
#include <cstdint>

// Begins a kernel that runs in blocks of `threads` at most. The host finds it by its name.
#define LKV_KERNEL(threads) extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads))) void

namespace lkv {

struct alignas(8) int2 {
  int32_t x, y;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};

// These hide the C library's, which only the host has.
__device__ __forceinline__ float fabsf(float x) { return __builtin_fabsf(x); }
__device__ __forceinline__ float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
__device__ __forceinline__ float fmaxf(float x, float y) { return __builtin_fmaxf(x, y); }
__device__ __forceinline__ float fminf(float x, float y) { return __builtin_fminf(x, y); }

namespace hip {

// Neighbouring registers, as the builtins take them.
template <class Element, int Count>
using Vector = Element __attribute__((ext_vector_type(Count)));

// Blocks and grids are one-dimensional.
__device__ __forceinline__ int thread_index() { return static_cast<int>(__builtin_amdgcn_workitem_id_x()); }
__device__ __forceinline__ int block_index() { return static_cast<int>(__builtin_amdgcn_workgroup_id_x()); }

// The runtime puts the launch's shape after a kernel's own arguments, laid out as code object version 5 has it.
struct HiddenArguments {
  int32_t block_count[3];
  uint16_t group_size[3];
};

__device__ __forceinline__ const HiddenArguments* hidden_arguments() {
  return (const HiddenArguments*)__builtin_amdgcn_implicitarg_ptr();  // only this cast changes an address space
}

// A kernel's argument where it lies. Taking the address of the parameter itself would copy it to scratch memory.
template <class Argument>
__device__ __forceinline__ const Argument& argument_in_place() {
  return *(const Argument*)__builtin_amdgcn_kernarg_segment_ptr();
}

// Orders the block's accesses to LDS. It doesn't wait for loads that go straight to LDS, or for global stores.
__device__ __forceinline__ void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

__device__ __forceinline__ void add_in_lds(int32_t& sum, int32_t value) {
  __scoped_atomic_fetch_add(&sum, value, __ATOMIC_RELAXED, __MEMORY_SCOPE_WRKGRP);
}

// Costs no instruction, but keeps the compiler from moving a wave's LDS accesses across it.
__device__ __forceinline__ void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

}  // namespace hip
}  // namespace lkv
