// An instruction in the form in which it is executed, and the table entry that gives it its meaning.
#pragma once

#include <bit>
#include <string_view>

#include "machine/basics.hpp"

namespace lkv::executor {

struct Wave;
struct Instruction;

constexpr int kVectorRegisters = 512, kFirstAgpr = 256;
constexpr int kScalarRegisters = 128, kVcc = 106, kM0 = 124, kExec = 126;

// An operand's type decides what a constant means, and which bit is the sign. kMask is one bit for each lane.
enum class Type : u8 { kNone, kMask, kB16, kF16, kB32, kF32, kU64, kI64, kF64 };

constexpr int registers_of(Type type) { return type >= Type::kU64 ? 2 : 1; }
constexpr bool is_16_bit(Type type) { return type == Type::kB16 || type == Type::kF16; }

struct Operand {
  enum Kind : u8 { kOff, kVector, kScalar, kInteger, kFloat };

  Kind kind = kOff;
  bool neg = false, abs = false, sext = false;
  u16 first = 0, count = 0;  // registers
  i64 integer = 0;
  double real = 0;

  [[nodiscard]] u64 constant(Type type) const {
    if (kind == kFloat) {
      if (type == Type::kF16) return std::bit_cast<u16>(static_cast<f16>(real));
      return registers_of(type) == 2 ? std::bit_cast<u64>(real) : std::bit_cast<u32>(static_cast<float>(real));
    }
    const bool is_literal = integer > 64;  // which has 32 bits, where the inline constants have the operand's width
    if (is_literal && type == Type::kF64) return integer << 32;
    return is_literal && type == Type::kI64 ? static_cast<i32>(integer) : integer;
  }
};

// Modifiers with lists hold them packed, first element lowest.
// clang-format off
enum Modifier : u8 {
  kOffset, kOffset0, kOffset1, kOffen, kToLds, kSc0, kSc1, kNonTemporal,
  kVmcnt, kLgkmcnt, kExpcnt,
  kClamp, kOpSel, kOpSelHi, kNegLo, kNegHi, kBitop3,
  kSrc0Sel, kSrc1Sel, kDstSel, kDstUnused,
  kQuadPerm, kRowShl, kRowShr, kRowRor, kWaveShl, kWaveShr, kWaveRol, kWaveRor, kRowMirror, kRowHalfMirror, kRowBcast,
  kRowNewBcast, kRowMask, kBankMask, kBoundCtrl,
  kModifierCount
};
// clang-format on

enum Selection { kByte0, kByte1, kByte2, kByte3, kWord0, kWord1, kDword };
enum UnusedBits { kPad, kSignExtend, kPreserve };

constexpr u64 modifier_set(auto... modifiers) { return ((u64{1} << modifiers) | ... | 0); }
constexpr u64 modifier_range(Modifier first, Modifier last) { return (u64{2} << last) - (u64{1} << first); }

// The queues whose operations finish in the order of their issue. Scalar loads are in neither.
enum Queue : u8 { kLdsQueue, kVectorMemoryQueue, kNoQueue };

// What an instruction reads without naming it as a source. The decoder appends these to its operands, in this order.
enum Implicit : u8 { kReadsDestination = 1, kReadsVcc = 2, kReadsOpSel = 4, kReadsBitop3 = 8 };

constexpr int kMaxSources = 4;

struct Opcode {
  void (*run)(Wave&, const Instruction&) = nullptr;
  u64 modifiers = 0;  // those that it honours
  // Arithmetic. For vectors, a source is one register of 64 lanes or two; the result is two, then one of flags.
  void (*lanes)(u32* result, const u32* const* sources) = nullptr;
  u64 (*scalar)(bool& scc, const u64* sources) = nullptr;
  Type result = Type::kNone;
  Type sources[kMaxSources] = {};
  u8 arity = 0;
  u8 implicit = 0;
  bool sets_flag = false;   // a carry or a comparison, which goes to a lane mask
  bool keeps_half = false;  // a 16-bit result leaves the register's other half alone
  // Memory.
  u8 bytes = 0;  // for each lane and address
  bool is_signed = false;
  bool high_half = false;
  Queue fills_from = kNoQueue;  // where its first operand comes from
};

struct Instruction {
  const Opcode* opcode = nullptr;  // none if it is refused
  Operand operands[6];
  int operand_count = 0;
  Queue fills_from = kNoQueue;
  u64 modifiers = 0;
  i32 values[kModifierCount] = {};
  u64 address = 0;  // in the code object
  std::string text;
  std::string refusal;

  [[nodiscard]] bool has(Modifier modifier) const { return (modifiers >> modifier & 1) != 0; }
  [[nodiscard]] i32 get(Modifier modifier, i32 otherwise = 0) const {
    return has(modifier) ? values[modifier] : otherwise;
  }
  [[nodiscard]] std::string_view mnemonic() const { return std::string_view(text).substr(0, text.find(' ')); }
};

// `text` is as LLVM prints it, and `first_word` starts its encoding.
Instruction decode(Target target, std::string_view text, u64 address, u32 first_word);

}  // namespace lkv::executor
