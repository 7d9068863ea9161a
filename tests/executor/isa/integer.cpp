// Vector moves, and integer and bit arithmetic.
#include <limits>

#include "isa/bits.hpp"
#include "isa/vector.hpp"

namespace lkv::executor {
namespace {

template <class T>
T smaller(T a, T b) {
  return a < b ? a : b;
}
template <class T>
T larger(T a, T b) {
  return a < b ? b : a;
}

template <class T>
T saturate(i64 value) {
  return smaller<i64>(larger<i64>(value, std::numeric_limits<T>::min()), std::numeric_limits<T>::max());
}

Flagged<u32> with_carry(u64 wide) { return {static_cast<u32>(wide), wide >> 32 != 0}; }

u64 low24(u32 a) { return a & 0xffffff; }
i64 low24(i32 a) { return a << 8 >> 8; }

// Selectors 0 to 7 pick a byte, 8 to 11 spread a half's sign, 12 is 0x00, and the rest are 0xff.
u32 permute_bytes(u32 high, u32 low, u32 selectors) {
  u32 result = 0;
#pragma GCC unroll 4
  for (int shift = 0; shift < 32; shift += 8) {
    const u32 selector = selectors >> shift & 0xff;
    const u32 byte = ((selector & 4) != 0 ? high : low) >> 8 * (selector & 3) & 0xff;
    const u32 sign = ((selector & 2) != 0 ? high : low) >> (16 * (selector & 1) + 15) & 1;
    result |= (selector < 8 ? byte : selector < 12 ? sign * 0xff : selector == 12 ? 0 : 0xff) << shift;
  }
  return result;
}

u32 by_truth_table(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
#pragma GCC unroll 8
  for (int row = 0; row < 8; ++row)
    result |= ((row & 4) != 0 ? a : ~a) & ((row & 2) != 0 ? b : ~b) & ((row & 1) != 0 ? c : ~c) & -(table >> row & 1);
  return result;
}

void add_moves_and_bits(Table& table) {
  vector(table, "v_mov_b32", [](u32 a) { return a; });
  for (const char* name : {"v_accvgpr_read_b32", "v_accvgpr_write_b32", "v_accvgpr_mov_b32"})
    add_alias(table, name, "v_mov_b32");
  vector(table, "v_mov_b64", [](u64 a) { return a; });
  vector(table, "v_cndmask_b32", [](u32 a, u32 b, bool second) { return second ? b : a; });
  vector(table, "v_not_b32", [](u32 a) { return ~a; });
  vector(table, "v_and_b32", [](u32 a, u32 b) { return a & b; });
  vector(table, "v_or_b32", [](u32 a, u32 b) { return a | b; });
  vector(table, "v_xor_b32", [](u32 a, u32 b) { return a ^ b; });
  vector(table, "v_xnor_b32", [](u32 a, u32 b) { return ~(a ^ b); });
  vector(table, "v_or3_b32", [](u32 a, u32 b, u32 c) { return a | b | c; });
  vector(table, "v_and_or_b32", [](u32 a, u32 b, u32 c) { return (a & b) | c; });
  vector(table, "v_bfi_b32", [](u32 mask, u32 a, u32 b) { return (mask & a) | (~mask & b); });
  also_reads(vector(table, "v_bitop3_b32", [](u32 a, u32 b, u32 c, u32 t) { return by_truth_table(a, b, c, t); }),
             kReadsBitop3);
  Opcode& narrow =
      vector(table, "v_bitop3_b16", [](u16 a, u16 b, u16 c, u32 t) -> u16 { return by_truth_table(a, b, c, t); });
  also_reads(narrow, kReadsBitop3);
  picks_halves(narrow);
  vector(table, "v_bfe_u32", [](u32 a, u32 offset, u32 width) { return bit_field(a, offset, width % 32); });
  vector(table, "v_bfe_i32", [](i32 a, u32 offset, u32 width) { return bit_field(a, offset, width % 32); });
  vector(table, "v_bfm_b32", [](u32 width, u32 offset) { return bit_mask<u32>(width, offset); });
  vector(table, "v_bfrev_b32", [](u32 a) { return reverse_bits(a); });
  vector(table, "v_bcnt_u32_b32", [](u32 a, u32 b) { return std::popcount(a) + b; });
  vector(table, "v_ffbl_b32", [](u32 a) { return lowest_one(a); });
  vector(table, "v_ffbh_u32", [](u32 a) { return zeros_above_highest_one(a); });
  vector(table, "v_ffbh_i32", [](i32 a) { return leading_sign_bits(a); });
  vector(table, "v_perm_b32", [](u32 a, u32 b, u32 selectors) { return permute_bytes(a, b, selectors); });
  vector(table, "v_alignbit_b32", [](u32 a, u32 b, u32 n) -> u32 { return (u64{a} << 32 | b) >> n % 32; });
  vector(table, "v_alignbyte_b32", [](u32 a, u32 b, u32 n) -> u32 { return (u64{a} << 32 | b) >> n % 4 * 8; });
  vector(table, "v_lshl_or_b32", [](u32 a, u32 n, u32 b) { return a << n % 32 | b; });
}

template <class U, class Count>
void add_shifts(Table& table) {
  using I = std::make_signed_t<U>;
  vector(table, format("v_lshlrev_b%u", kBits<U>), [](Count n, U a) -> U { return a << n % kBits<U>; });
  vector(table, format("v_lshrrev_b%u", kBits<U>), [](Count n, U a) -> U { return a >> n % kBits<U>; });
  vector(table, format("v_ashrrev_i%u", kBits<U>), [](Count n, I a) -> I { return a >> n % kBits<U>; });
}

// Sums and extrema, which all four types of 16 and 32 bits have.
template <class T>
void add_ordered(Table& table, const char* type) {
  const auto named = [&](const char* stem, const char* end = "") { return format("v_%s_%s%s", stem, type, end); };
  const auto newer = [](Opcode& opcode) {
    if (sizeof(T) == 2) picks_halves(opcode);
  };
  const auto sum = [&](Opcode& opcode) {
    opcode.modifiers |= modifier_set(kClamp);  // the decoder then takes the entry that ends in "clamp"
    if (std::is_signed_v<T>) newer(opcode);
  };
  sum(vector(table, named("add"), [](T a, T b) -> T { return static_cast<u32>(a) + b; }));
  sum(vector(table, named("sub"), [](T a, T b) -> T { return static_cast<u32>(a) - b; }));
  sum(vector(table, named("add", " clamp"), [](T a, T b) { return saturate<T>(i64{a} + b); }));
  sum(vector(table, named("sub", " clamp"), [](T a, T b) { return saturate<T>(i64{a} - b); }));
  if constexpr (std::is_unsigned_v<T>) {
    sum(vector(table, named("subrev"), [](T a, T b) -> T { return b - a; }));
    sum(vector(table, named("subrev", " clamp"), [](T a, T b) { return saturate<T>(i64{b} - a); }));
  }
  vector(table, named("min"), [](T a, T b) { return smaller(a, b); });
  vector(table, named("max"), [](T a, T b) { return larger(a, b); });
  newer(vector(table, named("min3"), [](T a, T b, T c) { return smaller(smaller(a, b), c); }));
  newer(vector(table, named("max3"), [](T a, T b, T c) { return larger(larger(a, b), c); }));
  newer(vector(table, named("med3"), [](T a, T b, T c) { return larger(smaller(a, b), smaller(larger(a, b), c)); }));
}

void add_sums(Table& table) {
  vector(table, "v_add3_u32", [](u32 a, u32 b, u32 c) { return a + b + c; });
  vector(table, "v_xad_u32", [](u32 a, u32 b, u32 c) { return (a ^ b) + c; });
  vector(table, "v_sad_u32", [](u32 a, u32 b, u32 c) { return larger(a, b) - smaller(a, b) + c; });
  vector(table, "v_lshl_add_u32", [](u32 a, u32 n, u32 b) { return (a << n % 32) + b; });
  vector(table, "v_add_lshl_u32", [](u32 a, u32 b, u32 n) { return (a + b) << n % 32; });
  vector(table, "v_lshl_add_u64", [](u64 a, u32 n, u64 b) { return (a << n % 8) + b; });
  vector(table, "v_add_co_u32", [](u32 a, u32 b) { return with_carry(u64{a} + b); });
  vector(table, "v_sub_co_u32", [](u32 a, u32 b) { return with_carry(u64{a} - b); });
  vector(table, "v_subrev_co_u32", [](u32 a, u32 b) { return with_carry(u64{b} - a); });
  vector(table, "v_addc_co_u32", [](u32 a, u32 b, bool carry) { return with_carry(u64{a} + b + carry); });
  vector(table, "v_subb_co_u32", [](u32 a, u32 b, bool borrow) { return with_carry(u64{a} - b - borrow); });
  vector(table, "v_subbrev_co_u32", [](u32 a, u32 b, bool borrow) { return with_carry(u64{b} - a - borrow); });
}

void add_products(Table& table) {
  vector(table, "v_mul_lo_u32", [](u32 a, u32 b) { return a * b; });
  vector(table, "v_mul_hi_u32", [](u32 a, u32 b) -> u32 { return u64{a} * b >> 32; });
  vector(table, "v_mul_hi_i32", [](i32 a, i32 b) -> i32 { return i64{a} * b >> 32; });
  vector(table, "v_mul_u32_u24", [](u32 a, u32 b) -> u32 { return low24(a) * low24(b); });
  vector(table, "v_mul_i32_i24", [](i32 a, i32 b) -> i32 { return low24(a) * low24(b); });
  vector(table, "v_mul_hi_u32_u24", [](u32 a, u32 b) -> u32 { return low24(a) * low24(b) >> 32; });
  vector(table, "v_mul_hi_i32_i24", [](i32 a, i32 b) -> i32 { return low24(a) * low24(b) >> 32; });
  vector(table, "v_mad_u32_u24", [](u32 a, u32 b, u32 c) -> u32 { return low24(a) * low24(b) + c; });
  vector(table, "v_mad_i32_i24", [](i32 a, i32 b, i32 c) -> i32 { return low24(a) * low24(b) + c; });
  vector(table, "v_mad_u64_u32", [](u32 a, u32 b, u64 c) { return Flagged<u64>{u64{a} * b + c, u64{a} * b + c < c}; });
  vector(table, "v_mad_i64_i32", [](i32 a, i32 b, i64 c) {
    const __int128 sum = static_cast<__int128>(i64{a} * b) + c;
    return Flagged<i64>{static_cast<i64>(sum), sum < 0};
  });
  vector(table, "v_mul_lo_u16", [](u16 a, u16 b) -> u16 { return u32{a} * b; });
  vector(table, "v_mad_legacy_u16", [](u16 a, u16 b, u16 c) -> u16 { return u32{a} * b + c; });
  picks_halves(add_alias(table, "v_mad_u16", "v_mad_legacy_u16"));
  picks_halves(vector(table, "v_mad_u32_u16", [](u16 a, u16 b, u32 c) { return u32{a} * b + c; }));
  picks_halves(vector(table, "v_mad_i32_i16", [](i16 a, i16 b, u32 c) { return a * b + c; }));
}

}  // namespace

void add_integer(Table& table) {
  add_moves_and_bits(table);
  add_shifts<u16, u16>(table);
  add_shifts<u32, u32>(table);
  add_shifts<u64, u32>(table);
  add_ordered<u16>(table, "u16");
  add_ordered<i16>(table, "i16");
  add_ordered<u32>(table, "u32");
  add_ordered<i32>(table, "i32");
  add_sums(table);
  add_products(table);
}

}  // namespace lkv::executor
