// Instructions on pairs: two halves of a register, or two registers of float32. They reuse the plain ones' arithmetic.
#include "isa/vector.hpp"
#include "machine/wave.hpp"

namespace lkv::executor {
namespace {

bool bit(int list, int place) { return (list >> place & 1) != 0; }

const u32* element_of(const Wave& wave, const Operand& operand, Type type, bool second, LaneValues& room) {
  if (is_16_bit(type)) {
    const u32* lanes = lanes_of(wave, operand, type, room);
    if (!second) return lanes;
    for (int lane = 0; lane < kLanes; ++lane) room.words[lane] = lanes[lane] >> 16;
    return room.words;
  }
  Operand element = operand;
  element.first += second, element.count = 1;
  if (second && operand.count == 0 && operand.constant(type) != 0)
    fault("an unknown modifier: the second element of a constant");
  return lanes_of(wave, element, type, room);
}

void run_packed(Wave& wave, const Instruction& instruction) {
  const Opcode& opcode = *instruction.opcode;
  LaneValues rooms[kMaxSources], results[2];
  for (const int half : {0, 1}) {
    const int seconds = half == 0 ? instruction.get(kOpSel) : instruction.get(kOpSelHi, 7);
    const int negated = instruction.get(half == 0 ? kNegLo : kNegHi);
    const u32* sources[kMaxSources];
    for (int i = 0; i < opcode.arity; ++i) {
      const u32* lanes = element_of(wave, instruction.operands[1 + i], opcode.sources[i], bit(seconds, i), rooms[i]);
      sources[i] = with_sign_modifiers(lanes, opcode.sources[i], false, bit(negated, i), rooms[i]);
    }
    opcode.lanes(results[half].words, sources);
    if (instruction.has(kClamp)) clamp_to_unit_interval(results[half].words, opcode.result);
  }
  const int reg = instruction.operands[0].first;
  if (is_16_bit(opcode.result)) {
    for (int lane = 0; lane < kLanes; ++lane) results[0].words[lane] |= results[1].words[lane] << 16;
  } else {
    wave.set_lanes(reg + 1, results[1].words, wave.exec());
  }
  wave.set_lanes(reg, results[0].words, wave.exec());
}

void move_pair(Wave& wave, const Instruction& instruction) {
  LaneValues room;
  u32 results[2][kLanes];
  for (const int i : {0, 1}) {
    const u32* lanes = element_of(wave, instruction.operands[1 + i], Type::kB32, bit(instruction.get(kOpSel), i), room);
    std::memcpy(results[i], lanes, sizeof results[i]);
  }
  for (const int i : {0, 1}) wave.set_lanes(instruction.operands[0].first + i, results[i], wave.exec());
}

// A float32 fma whose sources are float16 where op_sel_hi says so. Its result may be rounded again, into a half.
template <Selection Destination>
void mixed_fma(Wave& wave, const Instruction& instruction) {
  LaneValues room, result;
  float terms[3][kLanes];
  for (int i = 0; i < 3; ++i) {
    const Operand& operand = instruction.operands[1 + i];
    const bool is_half = bit(instruction.get(kOpSelHi), i);
    const Type type = is_half ? Type::kF16 : Type::kF32;
    const u32* lanes = element_of(wave, operand, type, is_half && bit(instruction.get(kOpSel), i), room);
    lanes = with_sign_modifiers(lanes, type, operand.abs, operand.neg, room);
    for (int lane = 0; lane < kLanes; ++lane)
      terms[i][lane] = is_half ? static_cast<float>(lane_value<f16>(lanes, lane)) : lane_value<float>(lanes, lane);
  }
  for (int lane = 0; lane < kLanes; ++lane)
    set_lane_value(result.words, lane, __builtin_fmaf(terms[0][lane], terms[1][lane], terms[2][lane]));
  if (instruction.has(kClamp)) clamp_to_unit_interval(result.words, Type::kF32);

  const int reg = instruction.operands[0].first;
  for (int lane = 0; Destination != kDword && lane < kLanes; ++lane) {
    const u32 half = std::bit_cast<u16>(static_cast<f16>(lane_value<float>(result.words, lane))),
              old = wave.v[reg][lane];
    result.words[lane] = Destination == kWord0 ? (old & 0xffff0000) | half : (old & 0xffff) | half << 16;
  }
  wave.set_lanes(reg, result.words, wave.exec());
}

}  // namespace

void add_packed(Table& table) {
  constexpr u64 kSelectors = modifier_set(kOpSel, kOpSelHi);
  for (const char* name :
       {"add_f32",       "mul_f32",       "fma_f32",     "add_f16",    "mul_f16", "fma_f16",       "min_f16",
        "max_f16",       "add_u16",       "sub_u16",     "add_i16",    "sub_i16", "add_u16 clamp", "sub_u16 clamp",
        "add_i16 clamp", "sub_i16 clamp", "min_u16",     "max_u16",    "min_i16", "max_i16",       "mul_lo_u16",
        "mad_u16",       "lshlrev_b16",   "lshrrev_b16", "ashrrev_i16"}) {
    Opcode& opcode = add_alias(table, format("v_pk_%s", name), format("v_%s", name));
    opcode.run = run_packed;
    opcode.modifiers = (opcode.modifiers & modifier_set(kClamp)) | kSelectors;
    if (opcode.result != Type::kB16) opcode.modifiers |= modifier_set(kNegLo, kNegHi);
  }
  add(table, "v_pk_mov_b32", {move_pair, kSelectors});
  add(table, "v_fma_mix_f32", {mixed_fma<kDword>, kSelectors | modifier_set(kClamp)});
  add(table, "v_fma_mixlo_f16", {mixed_fma<kWord0>, kSelectors | modifier_set(kClamp)});
  add(table, "v_fma_mixhi_f16", {mixed_fma<kWord1>, kSelectors | modifier_set(kClamp)});
}

}  // namespace lkv::executor
