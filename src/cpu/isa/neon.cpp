// Armv8's Advanced SIMD.
#include <arm_neon.h>

#include "cpu/kernels/float_routines.hpp"
#include "cpu/kernels/mxfp4_table.hpp"

namespace lkv::cpu {
namespace {

struct Neon {
  using Floats = float __attribute__((vector_size(16)));
  using Ints = int32_t __attribute__((vector_size(16)));
  using Doubles = double __attribute__((vector_size(16)));

  // Sixteen sums keep four multiply-add pipes busy, and leave registers for the next step's operands.
  static constexpr int kTile = 96;
  static constexpr int kScoreTokens = 4;
  static constexpr int kScoreVectors = 4;
  static constexpr int kValueRows = 4;
  static constexpr int kValueVectors = 4;

  LKV_SHARED static Floats multiply_add(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }
  LKV_SHARED static Doubles multiply_add(Doubles a, Doubles b, Doubles sum) { return vfmaq_f64(sum, a, b); }

  LKV_SHARED static void widen_bf16(uint16x8_t codes, Floats* target) {
    target[0] = vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(codes), 16));
    target[1] = vreinterpretq_f32_u32(vshll_high_n_u16(codes, 16));
  }

  LKV_SHARED static void widen_fp16(uint16x8_t codes, Floats* target) {
    target[0] = vcvt_f32_f16(vget_low_f16(vreinterpretq_f16_u16(codes)));
    target[1] = vcvt_high_f32_f16(vreinterpretq_f16_u16(codes));
  }

  LKV_SHARED static auto read_bf16(const uint8_t* codes) {
    Block<Neon> block;
    LKV_UNROLLED for (int64_t i = 0; i < 4; ++i) widen_bf16(load<uint16x8_t>(codes + 16 * i), block.vectors + 2 * i);
    return block;
  }

  LKV_SHARED static auto read_fp16(const uint8_t* codes) {
    Block<Neon> block;
    LKV_UNROLLED for (int64_t i = 0; i < 4; ++i) widen_fp16(load<uint16x8_t>(codes + 16 * i), block.vectors + 2 * i);
    return block;
  }

  template <Scalar Type>
  LKV_SHARED static auto read_fp8(const uint8_t* codes) {
    Block<Neon> block;
    LKV_UNROLLED for (int64_t i = 0; i < 4; ++i) {
      const uint16x8_t widened = vreinterpretq_u16_s16(vmovl_s8(load<int8x8_t>(codes + 8 * i)));
      widen_fp16(fp8_as_fp16<Type>(widened), block.vectors + 2 * i);
    }
    return block;
  }

  LKV_SHARED static auto read_mxfp4(const uint8_t* pairs, uint8_t scale) {
    const uint8x16_t both = vld1q_u8(pairs);
    const uint8x16x2_t codes = vzipq_u8(vandq_u8(both, vdupq_n_u8(0xF)), vshrq_n_u8(both, 4));
    const Mxfp4Values& table = kMxfp4Table.by_scale[scale];
    Block<Neon> block;
    LKV_UNROLLED for (int64_t i = 0; i < 2; ++i) {
      const uint8x16x2_t words =
          vzipq_u8(vqtbl1q_u8(vld1q_u8(table.low), codes.val[i]), vqtbl1q_u8(vld1q_u8(table.high), codes.val[i]));
      widen_bf16(vreinterpretq_u16_u8(words.val[0]), block.vectors + 4 * i);
      widen_bf16(vreinterpretq_u16_u8(words.val[1]), block.vectors + 4 * i + 2);
    }
    return block;
  }
};

}  // namespace

constinit const Routines kNeonRoutines = float_routines<Neon>("cpu_neon", "cpu_neon_exact");

}  // namespace lkv::cpu
