/* What the hardware allows: the kernels that `latentkv bench` holds its times against. The benchmark loads them with
 * ctypes; they are no part of the C ABI. */
#ifndef LATENTKV_PROBE_PROBE_H
#define LATENTKV_PROBE_PROBE_H

#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)
extern "C" {

/* Each read kernel comes in several variants, since none is the fastest at every size. */
int lkv_probe_cpu_read_variants(void);
int lkv_probe_cuda_read_variants(void);
int lkv_probe_hip_read_variants(void);

/* Reads whole cache lines of `data`, and returns a checksum: the exclusive or of their 64-bit words. */
uint64_t lkv_probe_cpu_read(int variant, const void* data, size_t bytes, int threads);

/* These queue a read of `data`, aligned to 16 bytes. They return null, or the launch's error. */
const char* lkv_probe_cuda_read(int variant, const void* data, size_t bytes, int multiprocessors, void* stream);
const char* lkv_probe_hip_read(int variant, const void* data, size_t bytes, int compute_units, void* stream);

/* Runs `rounds` rounds of independent multiply-adds on each thread, and returns how many floating-point operations that
 * was: 0 where this CPU lacks the instruction set. */
double lkv_probe_cpu_multiply_add(const char* instruction_set, int64_t rounds, int threads);
}
#pragma GCC visibility pop

#endif
