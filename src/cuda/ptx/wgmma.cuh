// A warpgroup's asynchronous matrix product, on sm_90a only.
// https://docs.nvidia.com/cuda/parallel-thread-execution/#asynchronous-warpgroup-level-matrix-instructions
#pragma once

#include <cstdint>

#include "cuda/ptx/operands.cuh"

namespace lkv::ptx {

// Comes between writing a product's registers and starting it.
__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all committed groups but the last `Pending`.
template <int Pending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving these registers' writes below a fence, or their reads above a wait.
__device__ __forceinline__ void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
__device__ __forceinline__ void pin(uint32_t& x) { asm volatile("" : "+r"(x)); }
template <class T, int Count>
__device__ __forceinline__ void pin(T (&registers)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) pin(registers[i]);
}

// An asm statement needs literal text, and numbers its inputs after its outputs. So macros spell out each size and
// type.
#define LKV_SUMS_4 "%0,%1,%2,%3"
#define LKV_SUMS_8 LKV_SUMS_4 ",%4,%5,%6,%7"
#define LKV_SUMS_16 LKV_SUMS_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define LKV_SUMS_32 LKV_SUMS_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define LKV_SUMS_64                                                  \
  LKV_SUMS_32                                                        \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define LKV_SUMS_128                                                             \
  LKV_SUMS_64                                                                    \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"             \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"             \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define LKV_BIND_4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define LKV_BIND_8(i) LKV_BIND_4(i), LKV_BIND_4((i) + 4)
#define LKV_BIND_16(i) LKV_BIND_8(i), LKV_BIND_8((i) + 8)
#define LKV_BIND_32(i) LKV_BIND_16(i), LKV_BIND_16((i) + 16)
#define LKV_BIND_64(i) LKV_BIND_32(i), LKV_BIND_32((i) + 32)
#define LKV_BIND_128(i) LKV_BIND_64(i), LKV_BIND_64((i) + 64)

#define LKV_EACH_SIZE(FORM, TYPES)                                                                         \
  static_assert(Count >= 4 && Count <= 128 && (Count & (Count - 1)) == 0);                                 \
  if constexpr (Count == 4) FORM(8, 4, "%4", "%5", "%6", "%7", "%8", "%9", "%10", "%11", TYPES);           \
  if constexpr (Count == 8) FORM(16, 8, "%8", "%9", "%10", "%11", "%12", "%13", "%14", "%15", TYPES);      \
  if constexpr (Count == 16) FORM(32, 16, "%16", "%17", "%18", "%19", "%20", "%21", "%22", "%23", TYPES);  \
  if constexpr (Count == 32) FORM(64, 32, "%32", "%33", "%34", "%35", "%36", "%37", "%38", "%39", TYPES);  \
  if constexpr (Count == 64) FORM(128, 64, "%64", "%65", "%66", "%67", "%68", "%69", "%70", "%71", TYPES); \
  if constexpr (Count == 128) FORM(256, 128, "%128", "%129", "%130", "%131", "%132", "%133", "%134", "%135", TYPES);

#define LKV_EACH_TYPE(FORM)                  \
  if constexpr (Type == Element::kF16) {     \
    LKV_EACH_SIZE(FORM, "k16.f32.f16.f16")   \
  } else {                                   \
    LKV_EACH_SIZE(FORM, "k16.f32.bf16.bf16") \
  }

// clang-format off
#define LKV_A_IN_REGISTERS(N, COUNT, A0, A1, A2, A3, B_BASE, B_STEP, ADD, B_MAJOR, TYPES)                            \
  asm volatile("{ .reg .pred p; .reg .b64 b; add.s64 b, " B_BASE "," B_STEP "; setp.ne.u32 p, " ADD ", 0;"           \
               "wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" LKV_SUMS_##COUNT "},"                               \
               "{" A0 "," A1 "," A2 "," A3 "}, b, p, 1, 1, " B_MAJOR "; }"                                           \
               : LKV_BIND_##COUNT(0)                                                                                 \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.base), "l"(b.step),                               \
                 "r"(static_cast<uint32_t>(add)), "n"(static_cast<int>(MajorB)))

#define LKV_A_IN_SHARED(N, COUNT, A_BASE, A_STEP, B_BASE, B_STEP, ADD, A_MAJOR, B_MAJOR, UNUSED, TYPES)              \
  asm volatile("{ .reg .pred p; .reg .b64 a, b; add.s64 a, " A_BASE "," A_STEP "; add.s64 b, " B_BASE "," B_STEP ";" \
               "setp.ne.u32 p, " ADD ", 0;"                                                                          \
               "wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" LKV_SUMS_##COUNT "},"                               \
               "a, b, p, 1, 1, " A_MAJOR "," B_MAJOR "; }"                                                           \
               : LKV_BIND_##COUNT(0)                                                                                 \
               : "l"(a.base), "l"(a.step), "l"(b.base), "l"(b.step), "r"(static_cast<uint32_t>(add)),                \
                 "n"(static_cast<int>(MajorA)), "n"(static_cast<int>(MajorB)))

#define LKV_FP8(N, COUNT, A0, A1, A2, A3, B_BASE, B_STEP, ADD, UNUSED, TYPES)                                       \
  asm volatile("{ .reg .pred p; .reg .b64 b; add.s64 b, " B_BASE "," B_STEP "; setp.ne.u32 p, " ADD ", 0;"           \
               "wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" LKV_SUMS_##COUNT "},"                               \
               "{" A0 "," A1 "," A2 "," A3 "}, b, p, 1, 1; }"                                                        \
               : LKV_BIND_##COUNT(0)                                                                                 \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.base), "l"(b.step), "r"(static_cast<uint32_t>(add)))
// clang-format on

// d[64 x N] = a[64 x 16] b[16 x N], plus d if `add`. N is 2 Count. Warp w of the group has rows 16 w to 16 w + 15.
// Among those, with g = lane / 4 and c = lane % 4:
//   a[i] is row g + 8 (i % 2), k = 8 (i / 2) + 2 c and the next;
//   d[i] is row g + 8 (i / 2 % 2), column 8 (i / 4) + 2 c + i % 2.
template <Element Type, Major MajorB = Major::kK, int Count>
__device__ __forceinline__ void wgmma(float (&d)[Count], const uint32_t (&a)[4], Descriptor b, bool add) {
  LKV_EACH_TYPE(LKV_A_IN_REGISTERS)
}

template <Element Type, Major MajorA = Major::kK, Major MajorB = Major::kK, int Count>
__device__ __forceinline__ void wgmma_shared(float (&d)[Count], Descriptor a, Descriptor b, bool add) {
  LKV_EACH_TYPE(LKV_A_IN_SHARED)
}

// The same for 8-bit values: a[64 x 32] of TypeA, and b[32 x N] of e4m3, which is K-major. a[i] has the four values
// from k = 16 (i / 2) + 4 c. Each addition keeps only about 13 bits below the largest term.
template <Element TypeA, int Count>
__device__ __forceinline__ void wgmma_fp8(float (&d)[Count], const uint32_t (&a)[4], Descriptor b, bool add) {
  static_assert(is_fp8(TypeA));
  if constexpr (TypeA == Element::kE4m3) {
    LKV_EACH_SIZE(LKV_FP8, "k32.f32.e4m3.e4m3")
  } else {
    LKV_EACH_SIZE(LKV_FP8, "k32.f32.e5m2.e4m3")
  }
}

}  // namespace lkv::ptx
