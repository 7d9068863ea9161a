// Kernels with one fault each, next to their correct twins. A twin's thread t writes in[t] to out[t].
// The compiler adds no waits for what assembly does, so each kernel has just those that it names.
#include "arguments.hpp"

using namespace lkv::hip;

#define TWINS(name)                                                                             \
  template <bool Right>                                                                         \
  __device__ __forceinline__ uint32_t name(const Arguments& a, int t);                          \
  LKV_KERNEL(128) right_##name(const Arguments a) { write(a, name<true>(a, thread_index())); }  \
  LKV_KERNEL(128) wrong_##name(const Arguments a) { write(a, name<false>(a, thread_index())); } \
  template <bool Right>                                                                         \
  __device__ __forceinline__ uint32_t name([[maybe_unused]] const Arguments& a, int t)

namespace {

using LdsWord = __attribute__((address_space(3))) uint32_t;

__device__ __forceinline__ void write(const Arguments& a, uint32_t value) { a.out[thread_index()] = value; }

__device__ __forceinline__ LdsWord* lds() {
  __shared__ static uint32_t words[128];
  return (LdsWord*)words;
}

__device__ __forceinline__ void wait_for_memory() { asm volatile("s_waitcnt vmcnt(0)" ::: "memory"); }
__device__ __forceinline__ void wait_for_lds() { asm volatile("s_waitcnt lgkmcnt(0)" ::: "memory"); }
__device__ __forceinline__ void barrier() { asm volatile("s_barrier" ::: "memory"); }

__device__ __forceinline__ uint32_t start_load(const uint32_t* from) {
  uint32_t value;
  asm volatile("global_load_dword %0, %1, off" : "=&v"(value) : "v"(from));
  return value;
}
__device__ __forceinline__ uint32_t start_read(int word) {
  uint32_t value;
  asm volatile("ds_read_b32 %0, %1" : "=&v"(value) : "v"(lds() + word));
  return value;
}
__device__ __forceinline__ void start_write(int word, uint32_t value) {
  asm volatile("ds_write_b32 %0, %1" : : "v"(lds() + word), "v"(value));
}
// To the wave's own 64 words.
__device__ __forceinline__ void start_copy(const uint32_t* from) {
  const uint32_t to = __builtin_amdgcn_readfirstlane((uintptr_t)(lds() + thread_index()));
  asm volatile("s_mov_b32 m0, %1\n s_nop 0\n global_load_lds_dword %0, off" : : "v"(from), "s"(to));
}
__device__ __forceinline__ uint32_t use(uint32_t value) {
  asm volatile("v_mov_b32 %0, %0" : "+v"(value));
  return value;
}
__device__ __forceinline__ uint32_t read(int word) {
  const uint32_t value = start_read(word);
  wait_for_lds();
  return use(value);
}

}  // namespace

TWINS(load_wait) {
  const uint32_t value = start_load(a.in + t);
  if (Right) wait_for_memory();
  return use(value);
}

TWINS(counted_wait) {
  const uint32_t older = start_load(a.in + t), newer = start_load(a.in + t);
  asm volatile("s_waitcnt vmcnt(1)");
  const uint32_t value = use(Right ? older : newer);
  asm volatile("s_waitcnt vmcnt(0)" : : "v"(older), "v"(newer));
  return value;
}

TWINS(overwrite_wait) {
  uint32_t value = start_load(a.in);
  if (Right) wait_for_memory();
  asm volatile("v_mov_b32 %0, %1" : "+v"(value) : "v"(1000 + t));
  return value;
}

TWINS(lds_wait) {
  start_write(t, a.in[t]);
  const uint32_t value = start_read(t);
  asm volatile("s_waitcnt lgkmcnt(%0)" : : "n"(Right ? 0 : 1));
  return use(value);
}

// Scalar loads return in any order, so leaving one outstanding covers neither.
TWINS(scalar_wait) {
  uint32_t older, newer, value;
  asm volatile(
      "s_load_dword %0, %3, 0\n s_load_dword %1, %3, 4\n s_waitcnt lgkmcnt(%4)\n v_mov_b32 %2, %0\n s_waitcnt "
      "lgkmcnt(0)"
      : "=&s"(older), "=&s"(newer), "=v"(value)
      : "s"(a.in), "n"(Right ? 0 : 1));
  return value + t;
}

TWINS(copy_wait) {
  start_copy(a.in + t);
  if (Right) wait_for_memory();
  return read(t);
}

TWINS(wait_before_copy) {
  start_write(t, a.in[t]);
  wait_for_lds();
  const uint32_t value = start_read(t);
  if (Right) wait_for_lds();
  start_copy(a.in);
  wait_for_lds();
  return use(value);
}

// The two waves add to each other's words too.
TWINS(barrier_after_atomics) {
  const auto add = [](int word, uint32_t value) {
    asm volatile("ds_add_u32 %0, %1" : : "v"(lds() + word), "v"(value));
  };
  start_write(t, a.in[t] - 3);
  wait_for_lds();
  barrier();
  add(t, 1);
  add(t ^ 64, 2);
  wait_for_lds();
  if (Right) barrier();
  return read(t);
}

TWINS(barrier_before_read) {
  start_write(t ^ 64, a.in[t ^ 64]);
  wait_for_lds();
  if (Right) barrier();
  return read(t);
}

TWINS(barrier_before_write) {
  start_write(t ^ 64, a.in[t ^ 64]);
  wait_for_lds(), barrier();
  const uint32_t value = read(t);
  if (Right) barrier();
  start_write(t ^ 64, 0);
  return value;
}

TWINS(barrier_between_writes) {
  start_write(t ^ 64, 0);
  wait_for_lds();
  if (Right) barrier();
  start_write(t, a.in[t]);
  wait_for_lds(), barrier();
  return read(t);
}

TWINS(wait_before_barrier) {
  start_write(t ^ 64, a.in[t ^ 64]);
  if (Right) wait_for_lds();
  barrier();
  return read(t);
}

TWINS(copy_wait_before_barrier) {
  start_copy(a.in + (t ^ 64));
  if (Right) wait_for_memory();
  barrier();
  wait_for_memory();
  return read(t ^ 64);
}

// Two waves may write different bytes of one word.
TWINS(separate_bytes) {
  asm volatile("ds_write_b8 %0, %1" : : "v"((uint32_t)(uintptr_t)(lds() + t % 64) + (Right ? t / 64 : 0)), "v"(t));
  return a.in[t];
}

TWINS(instruction) {
  if (!Right) asm volatile("s_sleep 1");
  return a.in[t];
}

TWINS(modifier) {
  uint32_t value = a.in[t];
  if (Right) asm volatile("v_mul_f32_e64 %0, 1.0, %0" : "+v"(value));
  if (!Right) asm volatile("v_mul_f32_e64 %0, 0.5, %0 mul:2" : "+v"(value));
  return value;
}

TWINS(active_lanes) {
  if (Right || t != 5) asm volatile("v_mfma_f32_16x16x16_bf16 a[0:3], a[4:5], a[4:5], 0" ::: "a0", "a1", "a2", "a3");
  return a.in[t];
}

// v_cvt_pk_bf16_f32 v0, v0, v0
LKV_KERNEL(64) only_gfx950(const Arguments a) {
  asm volatile(".long 0xd2680000, 0x00020100" ::: "v0");
  write(a, 0);
}

// In these, `number` is an offset in bytes.
LKV_KERNEL(64) load_at(const Arguments a) { write(a, *(const uint32_t*)((const char*)a.in + a.number)); }
LKV_KERNEL(64) gather_at(const Arguments a) {
  write(a, ((const uint32_t*)((const char*)a.in + a.number))[thread_index()]);
}
LKV_KERNEL(64) store_at(const Arguments a) { ((uint32_t*)((char*)a.out + a.number))[thread_index()] = 7; }
LKV_KERNEL(64) argument_at(const Arguments a) {
  write(a, *(const uint32_t*)((const char*)&argument_in_place<Arguments>() + a.number));
}
LKV_KERNEL(64) read_lds_at(const Arguments a) {
  uint64_t value;
  asm volatile("ds_read_b64 %0, %1\n s_waitcnt lgkmcnt(0)"
               : "=v"(value)
               : "v"((uint32_t)((uintptr_t)lds() + a.number)));
  write(a, value);
}

LKV_KERNEL(64) overwrite_argument(const Arguments) {
  asm volatile("global_store_dword %0, %1, off" : : "v"(&argument_in_place<Arguments>()), "v"(0));
}

// Each block stores a word, then loads its own (0), the other block's (1), or its own through the scalar cache (2).
LKV_KERNEL(64) load_after_store(const Arguments a) {
  a.out[block_index()] = 7;
  wait_for_memory();
  const uint32_t* word = a.out + (block_index() ^ a.number % 2);
  uint32_t value = start_load(word), scalar = 0;
  wait_for_memory();
  if (a.number == 2) asm volatile("s_load_dword %0, %1, 0\n s_waitcnt lgkmcnt(0)" : "=s"(scalar) : "s"(word));
  a.out[2 + block_index()] = use(value) + scalar;
}

// Each block reads what it never wrote, and leaves zeros behind.
LKV_KERNEL(64) unwritten(const Arguments a) {
  uint32_t vector, accumulator, scalar;
  asm volatile(
      "v_mov_b32 %0, v40\n v_accvgpr_read_b32 %1, a9\n v_mov_b32 %2, s40\n"
      "v_mov_b32 v40, 0\n v_accvgpr_write_b32 a9, 0\n s_mov_b32 s40, 0"
      : "=&v"(vector), "=&v"(accumulator), "=&v"(scalar)
      :
      : "v40", "a9", "s40");
  a.out[64 * block_index() + thread_index()] = ~(vector & accumulator & scalar & read(thread_index()));
  start_write(thread_index(), 0);
}
