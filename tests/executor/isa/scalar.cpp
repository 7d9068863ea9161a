// Scalar arithmetic. An instruction is a function of SCC, which it may set, and of its sources.
#include <utility>

#include "isa/bits.hpp"
#include "isa/table.hpp"
#include "machine/wave.hpp"

namespace lkv::executor {
namespace {

void run_scalar(Wave& wave, const Instruction& instruction) {
  const Opcode& opcode = *instruction.opcode;
  const bool has_result = opcode.result != Type::kNone;
  u64 sources[kMaxSources];
  for (int i = 0; i < opcode.arity; ++i)
    sources[i] = wave.uniform(instruction.operands[has_result + i], opcode.sources[i]);
  const u64 result = opcode.scalar(wave.scc, sources);
  if (has_result) wave.set_uniform(instruction.operands[0], result);
}

template <class Function, class Result, class... Sources, size_t... I>
u64 call(bool& scc, const u64* sources, Result (Function::* /*signature*/)(bool&, Sources...) const,
         std::index_sequence<I...> /*places*/) {
  if constexpr (std::is_void_v<Result>) {
    return Function{}(scc, static_cast<Sources>(sources[I])...), 0;
  } else {
    return Function{}(scc, static_cast<Sources>(sources[I])...);
  }
}

template <class Function, class Result, class... Sources>
constexpr Opcode scalar_opcode(Result (Function::* /*signature*/)(bool&, Sources...) const) {
  return {.run = run_scalar,
          .scalar =
              [](bool& scc, const u64* sources) {
                return call(scc, sources, &Function::operator(), std::index_sequence_for<Sources...>());
              },
          .result = type_of<Result>(),
          .sources = {type_of<Sources>()...},
          .arity = sizeof...(Sources)};
}

template <class Function>
Opcode& scalar(Table& table, std::string_view name, Function /*function*/) {
  static constexpr Opcode kOpcode = scalar_opcode(&Function::operator());
  return add(table, name, kOpcode);
}

template <class T>
T nonzero(bool& scc, T value) {
  scc = value != 0;
  return value;
}

u32 carry(bool& scc, u64 wide) {
  scc = wide >> 32 != 0;
  return wide;
}

i32 overflow(bool& scc, i64 wide) {
  scc = wide != static_cast<i32>(wide);
  return wide;
}

template <class T>
T choose(bool& scc, bool first, T a, T b) {
  scc = first;
  return first ? a : b;
}

template <class U>
void add_bitwise(Table& table) {
  using I = std::make_signed_t<U>;
  const auto named = [](const char* stem) { return format("s_%s%u", stem, kBits<U>); };
  scalar(table, named("mov_b"), [](bool&, U a) { return a; });
  scalar(table, named("cmov_b"), [](bool& scc, U a, U old) { return scc ? a : old; }).implicit = kReadsDestination;
  scalar(table, named("cselect_b"), [](bool& scc, U a, U b) { return scc ? a : b; });
  scalar(table, named("not_b"), [](bool& scc, U a) { return nonzero(scc, ~a); });
  scalar(table, named("and_b"), [](bool& scc, U a, U b) { return nonzero(scc, a & b); });
  scalar(table, named("or_b"), [](bool& scc, U a, U b) { return nonzero(scc, a | b); });
  scalar(table, named("xor_b"), [](bool& scc, U a, U b) { return nonzero(scc, a ^ b); });
  scalar(table, named("andn2_b"), [](bool& scc, U a, U b) { return nonzero(scc, a & ~b); });
  scalar(table, named("orn2_b"), [](bool& scc, U a, U b) { return nonzero(scc, a | ~b); });
  scalar(table, named("nand_b"), [](bool& scc, U a, U b) { return nonzero(scc, ~(a & b)); });
  scalar(table, named("nor_b"), [](bool& scc, U a, U b) { return nonzero(scc, ~(a | b)); });
  scalar(table, named("xnor_b"), [](bool& scc, U a, U b) { return nonzero(scc, ~(a ^ b)); });
  scalar(table, named("lshl_b"), [](bool& scc, U a, u32 n) { return nonzero(scc, a << n % kBits<U>); });
  scalar(table, named("lshr_b"), [](bool& scc, U a, u32 n) { return nonzero(scc, a >> n % kBits<U>); });
  scalar(table, named("ashr_i"), [](bool& scc, I a, u32 n) { return nonzero(scc, a >> n % kBits<U>); });
  scalar(table, named("bfe_u"), [](bool& scc, U a, u32 b) { return nonzero(scc, bit_field(a, b, b >> 16 & 127)); });
  scalar(table, named("bfe_i"), [](bool& scc, I a, u32 b) { return nonzero(scc, bit_field(a, b, b >> 16 & 127)); });
  scalar(table, named("bfm_b"), [](bool&, u32 width, u32 offset) { return bit_mask<U>(width, offset); });
  scalar(table, named("brev_b"), [](bool&, U a) { return reverse_bits(a); });
  scalar(table, named("bcnt1_i32_b"), [](bool& scc, U a) { return nonzero(scc, std::popcount(a)); });
  scalar(table, named("ff1_i32_b"), [](bool&, U a) { return lowest_one(a); });
  scalar(table, named("flbit_i32_b"), [](bool&, U a) { return zeros_above_highest_one(a); });
  scalar(table, named("bitcmp0_b"), [](bool& scc, U a, u32 n) { scc = (a >> n % kBits<U> & 1) == 0; });
  scalar(table, named("bitcmp1_b"), [](bool& scc, U a, u32 n) { scc = (a >> n % kBits<U> & 1) != 0; });
  scalar(table, named("bitset0_b"), [](bool&, u32 n, U old) { return old & ~bit_mask<U>(1, n); }).implicit =
      kReadsDestination;
  scalar(table, named("bitset1_b"), [](bool&, u32 n, U old) { return old | bit_mask<U>(1, n); }).implicit =
      kReadsDestination;
}

// The "k" forms take a constant of 16 bits as B.
template <class A, class B>
void add_relations(Table& table, const char* stem, const char* type) {
  const auto named = [&](const char* relation) { return format("s_%s_%s_%s", stem, relation, type); };
  scalar(table, named("eq"), [](bool& scc, A a, B b) { scc = a == b; });
  scalar(table, named("lg"), [](bool& scc, A a, B b) { scc = a != b; });
  scalar(table, named("lt"), [](bool& scc, A a, B b) { scc = a < b; });
  scalar(table, named("le"), [](bool& scc, A a, B b) { scc = a <= b; });
  scalar(table, named("gt"), [](bool& scc, A a, B b) { scc = a > b; });
  scalar(table, named("ge"), [](bool& scc, A a, B b) { scc = a >= b; });
}

void add_arithmetic(Table& table) {
  scalar(table, "s_add_u32", [](bool& scc, u32 a, u32 b) { return carry(scc, u64{a} + b); });
  scalar(table, "s_sub_u32", [](bool& scc, u32 a, u32 b) { return carry(scc, u64{a} - b); });
  scalar(table, "s_addc_u32", [](bool& scc, u32 a, u32 b) { return carry(scc, u64{a} + b + scc); });
  scalar(table, "s_subb_u32", [](bool& scc, u32 a, u32 b) { return carry(scc, u64{a} - b - scc); });
  scalar(table, "s_add_i32", [](bool& scc, i32 a, i32 b) { return overflow(scc, i64{a} + b); });
  scalar(table, "s_sub_i32", [](bool& scc, i32 a, i32 b) { return overflow(scc, i64{a} - b); });
  scalar(table, "s_lshl1_add_u32", [](bool& scc, u32 a, u32 b) { return carry(scc, u64{a} * 2 + b); });
  scalar(table, "s_lshl2_add_u32", [](bool& scc, u32 a, u32 b) { return carry(scc, u64{a} * 4 + b); });
  scalar(table, "s_lshl3_add_u32", [](bool& scc, u32 a, u32 b) { return carry(scc, u64{a} * 8 + b); });
  scalar(table, "s_lshl4_add_u32", [](bool& scc, u32 a, u32 b) { return carry(scc, u64{a} * 16 + b); });
  scalar(table, "s_mul_i32", [](bool&, u32 a, u32 b) { return a * b; });
  scalar(table, "s_mul_hi_u32", [](bool&, u32 a, u32 b) -> u32 { return u64{a} * b >> 32; });
  scalar(table, "s_mul_hi_i32", [](bool&, i32 a, i32 b) -> i32 { return i64{a} * b >> 32; });
  scalar(table, "s_min_i32", [](bool& scc, i32 a, i32 b) { return choose(scc, a < b, a, b); });
  scalar(table, "s_min_u32", [](bool& scc, u32 a, u32 b) { return choose(scc, a < b, a, b); });
  scalar(table, "s_max_i32", [](bool& scc, i32 a, i32 b) { return choose(scc, a >= b, a, b); });
  scalar(table, "s_max_u32", [](bool& scc, u32 a, u32 b) { return choose(scc, a >= b, a, b); });
  scalar(table, "s_abs_i32", [](bool& scc, i32 a) { return nonzero<u32>(scc, a < 0 ? -i64{a} : a); });
  scalar(table, "s_flbit_i32", [](bool&, i32 a) { return leading_sign_bits(a); });
  scalar(table, "s_sext_i32_i8", [](bool&, i32 a) { return bit_field(a, 0, 8); });
  scalar(table, "s_sext_i32_i16", [](bool&, i32 a) { return bit_field(a, 0, 16); });
  scalar(table, "s_pack_ll_b32_b16", [](bool&, u32 a, u32 b) { return (a & 0xffff) | b << 16; });
  scalar(table, "s_pack_lh_b32_b16", [](bool&, u32 a, u32 b) { return (a & 0xffff) | (b & 0xffff0000); });
  scalar(table, "s_pack_hh_b32_b16", [](bool&, u32 a, u32 b) { return a >> 16 | (b & 0xffff0000); });
  scalar(table, "s_movk_i32", [](bool&, i16 k) -> i32 { return k; });
  scalar(table, "s_addk_i32", [](bool& scc, i16 k, i32 old) { return overflow(scc, i64{old} + k); }).implicit =
      kReadsDestination;
  scalar(table, "s_mulk_i32", [](bool&, i16 k, u32 old) { return old * k; }).implicit = kReadsDestination;
}

}  // namespace

void add_scalar(Table& table) {
  add_bitwise<u32>(table);
  add_bitwise<u64>(table);
  add_arithmetic(table);
  add_relations<i32, i32>(table, "cmp", "i32");
  add_relations<u32, u32>(table, "cmp", "u32");
  add_relations<u64, u64>(table, "cmp", "u64");
  add_relations<i32, i16>(table, "cmpk", "i32");
  add_relations<u32, u16>(table, "cmpk", "u32");
}

}  // namespace lkv::executor
