// Kernels that show what instructions compute. Unless it says otherwise, lane l takes element l of `in`, and writes
// element l of `out`.
#include "arguments.hpp"
#include "arithmetic.hpp"

using namespace lkv::hip;

namespace {

template <class T>
__device__ __forceinline__ T input(const Arguments& a, int array = 0) {
  return reinterpret_cast<const T*>(a.in)[64 * array + thread_index()];
}

template <class T>
__device__ __forceinline__ void output(const Arguments& a, T value, int array = 0) {
  reinterpret_cast<T*>(a.out)[64 * array + thread_index()] = value;
}

template <class T>
__device__ __forceinline__ auto* in_lds(T* pointer) {
  return (__attribute__((address_space(3))) T*)pointer;
}

}  // namespace

// With a case for each block, the values are uniform, and the compiler takes scalar instructions where it can.
LKV_KERNEL(64) case_for_each_lane(const Arguments a) {
  const int index = 64 * block_index() + thread_index();
  arithmetic::compute(a.in + 3 * index, a.out + arithmetic::kMaxResults * index);
}
LKV_KERNEL(64) case_for_each_block(const Arguments a) {
  arithmetic::compute(a.in + 3 * block_index(), a.out + arithmetic::kMaxResults * block_index());
}

// Two float32 operations at once, with halves exchanged and negated.
LKV_KERNEL(64) packed(const Arguments a) {
  using Pair = Vector<float, 2>;
  const Pair x = input<Pair>(a, 0), y = input<Pair>(a, 1);
  output(a, __builtin_elementwise_fma(x.yx, -y, y.xx));
}

// Lanes 8 to 11 are inactive, and the old value is 7.
LKV_KERNEL(64) across_lanes(const Arguments a) {
  const int value = input<int>(a);
  if (thread_index() / 4 == 2) return;
  output(a, __builtin_amdgcn_update_dpp(7, value, 0x1b, 15, 15, false), 0);   // quad_perm:[3,2,1,0]
  output(a, __builtin_amdgcn_update_dpp(7, value, 0x112, 15, 15, false), 1);  // row_shr:2
  output(a, __builtin_amdgcn_update_dpp(7, value, 0x101, 5, 15, true), 2);    // row_shl:1, rows 0 and 2, or else 0
  output(a, __builtin_amdgcn_ds_bpermute(4 * (63 - thread_index()), value), 3);
  output(a, __builtin_amdgcn_ds_swizzle(value, 0x401f), 4);  // exchanges lanes that are 16 apart
  output(a, __builtin_amdgcn_readlane(value, 40) + __builtin_amdgcn_mbcnt_hi(~0U, __builtin_amdgcn_mbcnt_lo(~0U, 0)),
         5);
}

// A, B and C take 16 bytes in each lane. `number` picks the type, and the depth: with 16, half of A and B is unused.
LKV_KERNEL(64) mfma(const Arguments a) {
  const auto x = input<Vector<short, 8>>(a, 0), y = input<Vector<short, 8>>(a, 1);
  const auto c = input<Vector<float, 4>>(a, 2);
  const auto g = (Vector<_Float16, 8>)x, h = (Vector<_Float16, 8>)y;
  if (a.number == 0) output<Vector<float, 4>>(a, __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(x.lo, y.lo, c, 0, 0, 0));
  if (a.number == 1) output<Vector<float, 4>>(a, __builtin_amdgcn_mfma_f32_16x16x16f16(g.lo, h.lo, c, 0, 0, 0));
#ifdef __gfx950__
  using Bf16 = Vector<__bf16, 8>;
  if (a.number == 2) output<Vector<float, 4>>(a, __builtin_amdgcn_mfma_f32_16x16x32_bf16((Bf16)x, (Bf16)y, c, 0, 0, 0));
  if (a.number == 3) output<Vector<float, 4>>(a, __builtin_amdgcn_mfma_f32_16x16x32_f16(g, h, c, 0, 0, 0));
#endif
}

LKV_KERNEL(64) widen_fp8(const Arguments a) {
  Vector<float, 4> values;
  values.lo = __builtin_amdgcn_cvt_pk_f32_fp8(input<int>(a), false);
  values.hi = __builtin_amdgcn_cvt_pk_f32_fp8(input<int>(a), true);
  output(a, values);
}

// Lane l reads 16 bytes of LDS at l * `number`, after two loads of 16 bytes.
LKV_KERNEL(64) strided_lds(const Arguments a) {
  using Quad = Vector<int, 4>;
  __shared__ static Quad lds[1024];
  lds[thread_index()] = input<Quad>(a, 0) + input<Quad>(a, 1);
  sync_wave();
  output(a, lds[thread_index() * a.number / 16]);
}

#ifdef __gfx950__
// The scale is 6, of which only the exponent counts.
LKV_KERNEL(64) widen_scaled(const Arguments a) {
  const int codes = input<int>(a);
  output(a, __builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(codes, 6, false), 0);
  output(a, __builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(codes, 6, true), 1);
  output(a, __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(codes, 6, 0), 2);
  output(a, __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(codes, 6, 1), 3);
  output(a, __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(codes, 6, 2), 4);
  output(a, __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(codes, 6, 3), 5);
}

// Lane l addresses piece l ^ 9.
LKV_KERNEL(64) transpose(const Arguments a) {
  __shared__ static Vector<int, 2> lds[64];
  lds[thread_index()] = input<Vector<int, 2>>(a);
  sync_wave();
  auto* piece = lds + (thread_index() ^ 9);
  output(a, __builtin_amdgcn_ds_read_tr16_b64_v4i16(in_lds((Vector<short, 4>*)piece)), 0);
  output(a, __builtin_amdgcn_ds_read_tr8_b64_v2i32(in_lds(piece)), 1);
}
#endif
