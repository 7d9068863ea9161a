// The instructions that the executor knows, by LLVM's names less the encoding's suffix. Each file here adds a family.
#pragma once

#include <type_traits>

#include "machine/instruction.hpp"

namespace lkv::executor {

const Opcode* find_opcode(Target target, const std::string& name);

struct Table;

Opcode& add(Table& table, std::string_view name, const Opcode& opcode);
// Adds a copy of an earlier entry.
Opcode& add_alias(Table& table, std::string_view name, std::string_view original);

void add_control(Table& table);
void add_scalar(Table& table);
void add_integer(Table& table);
void add_float(Table& table);
void add_comparisons(Table& table);
void add_conversions(Table& table, Target target);
void add_packed(Table& table);
void add_cross_lane(Table& table);
void add_matrix(Table& table);
void add_lds(Table& table);
void add_global(Table& table, Target target);

template <class T>
constexpr Type type_of() {
  if constexpr (std::is_void_v<T>) {
    return Type::kNone;
  } else if constexpr (std::is_same_v<T, bool>) {
    return Type::kMask;
  } else if constexpr (std::is_integral_v<T>) {
    if (sizeof(T) == 8) return std::is_signed_v<T> ? Type::kI64 : Type::kU64;
    return sizeof(T) == 4 ? Type::kB32 : Type::kB16;
  } else {
    return sizeof(T) == 8 ? Type::kF64 : sizeof(T) == 4 ? Type::kF32 : Type::kF16;
  }
}

}  // namespace lkv::executor
