// Vector comparisons, whose result is a lane mask.
#include "isa/vector.hpp"

namespace lkv::executor {
namespace {

template <class T>
void add_relations(Table& table, const char* type) {
  const auto named = [&](const char* relation) { return format("v_cmp_%s_%s", relation, type); };
  vector(table, named("eq"), [](T a, T b) { return a == b; });
  vector(table, named(std::is_integral_v<T> ? "ne" : "neq"), [](T a, T b) { return a != b; });
  vector(table, named("lt"), [](T a, T b) { return a < b; });
  vector(table, named("le"), [](T a, T b) { return a <= b; });
  vector(table, named("gt"), [](T a, T b) { return a > b; });
  vector(table, named("ge"), [](T a, T b) { return a >= b; });
  if constexpr (!std::is_integral_v<T>) {
    vector(table, named("nlt"), [](T a, T b) { return !(a < b); });
    vector(table, named("nle"), [](T a, T b) { return !(a <= b); });
    vector(table, named("ngt"), [](T a, T b) { return !(a > b); });
    vector(table, named("nge"), [](T a, T b) { return !(a >= b); });
    vector(table, named("lg"), [](T a, T b) { return a < b || a > b; });
    vector(table, named("nlg"), [](T a, T b) { return !(a < b || a > b); });
    vector(table, named("o"), [](T a, T b) { return !__builtin_isunordered(a, b); });
    vector(table, named("u"), [](T a, T b) { return __builtin_isunordered(a, b) != 0; });
  }
}

// The classes are signalling and quiet NaN, then from -infinity through normal, subnormal and zero up to +infinity.
template <int Bits, int MantissaBits>
bool is_in_classes(u32 value, u32 classes) {
  constexpr u32 kSign = 1U << (Bits - 1), kNormal = 1U << MantissaBits, kInfinity = kSign - kNormal;
  const u32 magnitude = value & ~kSign;
  const int size = (magnitude > 0) + (magnitude >= kNormal) + (magnitude == kInfinity);
  const int number = (value & kSign) != 0 ? 5 - size : 6 + size;
  return (classes >> (magnitude > kInfinity ? magnitude >= kInfinity + kNormal / 2 : number) & 1) != 0;
}

}  // namespace

void add_comparisons(Table& table) {
  add_relations<u16>(table, "u16");
  add_relations<i16>(table, "i16");
  add_relations<u32>(table, "u32");
  add_relations<i32>(table, "i32");
  add_relations<u64>(table, "u64");
  add_relations<i64>(table, "i64");
  add_relations<f16>(table, "f16");
  add_relations<float>(table, "f32");
  vector(table, "v_cmp_class_f16", [](f16 a, u32 set) { return is_in_classes<16, 10>(std::bit_cast<u16>(a), set); });
  vector(table, "v_cmp_class_f32", [](float a, u32 set) { return is_in_classes<32, 23>(std::bit_cast<u32>(a), set); });
}

}  // namespace lkv::executor
