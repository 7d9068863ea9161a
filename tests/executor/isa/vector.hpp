// Makes a vector instruction of a function of one lane's values, whose signature gives the operands' types.
//
// A bool is a lane's bit of a mask. Only the loop over the lanes is instantiated for each instruction. Constants,
// signs, SDWA, DPP and the execution mask are handled once, in vector.cpp.
#pragma once

#include <utility>

#include "isa/table.hpp"

namespace lkv::executor {

template <class T>
struct Flagged {
  T value;
  bool flag;
};

// Room for a value of up to 64 bits in each lane, and for a flag.
struct alignas(64) LaneValues {
  u32 words[3 * kLanes];
};
constexpr int kFlags = 2 * kLanes;

void run_vector(Wave& wave, const Instruction& instruction);

// An operand's bits in each lane, in the registers themselves or else in `room`.
const u32* lanes_of(const Wave& wave, const Operand& operand, Type type, LaneValues& room);
const u32* with_sign_modifiers(const u32* lanes, Type type, bool abs, bool neg, LaneValues& room);
void clamp_to_unit_interval(u32* lanes, Type type);

template <class T>
[[gnu::always_inline]] inline T lane_value(const u32* words, int lane) {
  if constexpr (sizeof(T) == 8) {
    return __builtin_bit_cast(T, words[lane] | u64{words[kLanes + lane]} << 32);
  } else if constexpr (sizeof(T) == 4) {
    return __builtin_bit_cast(T, words[lane]);
  } else if constexpr (sizeof(T) == 2) {
    return __builtin_bit_cast(T, static_cast<u16>(words[lane]));
  } else {
    return words[lane] != 0;
  }
}

template <class T>
[[gnu::always_inline]] inline void set_lane_value(u32* words, int lane, T value) {
  if constexpr (requires { value.flag; }) {
    set_lane_value(words, lane, value.value);
    set_lane_value(words, lane, value.flag);
  } else if constexpr (sizeof(T) == 8) {
    words[lane] = __builtin_bit_cast(u64, value);
    words[kLanes + lane] = __builtin_bit_cast(u64, value) >> 32;
  } else if constexpr (sizeof(T) == 4) {
    words[lane] = __builtin_bit_cast(u32, value);
  } else if constexpr (sizeof(T) == 2) {
    words[lane] = __builtin_bit_cast(u16, value);
  } else {
    words[kFlags + lane] = value;
  }
}

template <class Function, class... Sources>
struct LaneLoop {
  template <size_t... I>
  [[gnu::flatten]] static void run(u32* __restrict result, const u32* const* sources) {
    const u32* const from[] = {sources[I]...};
    for (int lane = 0; lane < kLanes; ++lane)
      set_lane_value(result, lane, Function{}(lane_value<Sources>(from[I], lane)...));
  }
  template <size_t... I>
  static constexpr auto pointer(std::index_sequence<I...> /*places*/) {
    return &run<I...>;
  }
};

template <class Function, class Result, class... Sources>
constexpr Opcode vector_opcode(Result (Function::* /*signature*/)(Sources...) const) {
  Opcode opcode{.run = run_vector,
                .modifiers = modifier_range(kSrc0Sel, kBoundCtrl),
                .lanes = LaneLoop<Function, Sources...>::pointer(std::index_sequence_for<Sources...>()),
                .sources = {type_of<Sources>()...},
                .arity = sizeof...(Sources)};
  if constexpr (requires(Result result) { result.flag; }) {
    opcode.result = type_of<decltype(Result::value)>(), opcode.sets_flag = true;
  } else if constexpr (std::is_same_v<Result, bool>) {
    opcode.sets_flag = true;
  } else {
    opcode.result = type_of<Result>();
  }
  if (opcode.result == Type::kF16 || opcode.result == Type::kF32) opcode.modifiers |= modifier_set(kClamp);
  return opcode;
}

template <class Function>
Opcode& vector(Table& table, std::string_view name, Function /*function*/) {
  static constexpr Opcode kOpcode = vector_opcode(&Function::operator());
  return add(table, name, kOpcode);
}

// For the 16-bit instructions that pick halves by op_sel. The older ones read low halves, and clear the high one.
inline void picks_halves(Opcode& opcode) {
  opcode.modifiers |= modifier_set(kOpSel);
  opcode.keeps_half = is_16_bit(opcode.result);
}

// Its function's last arguments are these.
inline void also_reads(Opcode& opcode, int implicit) {
  opcode.implicit = implicit;
  if ((implicit & kReadsOpSel) != 0) opcode.modifiers |= modifier_set(kOpSel);
  if ((implicit & kReadsBitop3) != 0) opcode.modifiers |= modifier_set(kBitop3);
}

}  // namespace lkv::executor
