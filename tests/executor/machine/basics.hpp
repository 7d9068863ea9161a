// The words that the whole executor shares.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace lkv::executor {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i8 = int8_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;
using f16 = _Float16;

constexpr int kLanes = 64;
constexpr int kMaxWaves = 16;
constexpr u64 kAllLanes = ~u64{0};
constexpr u8 kPoison = 0xff;  // NaN in each type that has one

enum class Target { kGfx942, kGfx950 };

inline const char* name_of(Target target) { return target == Target::kGfx950 ? "gfx950" : "gfx942"; }
inline u32 lds_capacity(Target target) { return (target == Target::kGfx950 ? 160 : 64) << 10; }

// What is thrown when code does something that a card would not, or might not, get right.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

[[gnu::format(printf, 1, 2)]] std::string format(const char* pattern, ...);
[[noreturn, gnu::cold, gnu::format(printf, 1, 2)]] void fault(const char* pattern, ...);

template <class Visit>
void for_each_lane(u64 mask, Visit visit) {
  for (; mask != 0; mask &= mask - 1) visit(__builtin_ctzll(mask));
}

}  // namespace lkv::executor
