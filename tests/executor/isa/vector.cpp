#include "isa/vector.hpp"

#include <algorithm>

#include "isa/bits.hpp"
#include "machine/wave.hpp"

namespace lkv::executor {
namespace {

struct Field {
  u32 offset, width;
};

Field field_of(int selection) {
  return selection < kWord0 ? Field{8U * selection, 8} : Field{16U * (selection - kWord0), 16};
}

const u32* select_field(const u32* lanes, int selection, bool sign_extend, LaneValues& room) {
  if (selection == kDword) return lanes;
  const auto [offset, width] = field_of(selection);
  const u32 mask = sign_extend ? ~0U : bit_mask<u32>(width, 0), above = 32 - offset - width, below = 32 - width;
  for (int lane = 0; lane < kLanes; ++lane) room.words[lane] = static_cast<i32>(lanes[lane] << above) >> below & mask;
  return room.words;
}

void place_field(u32* __restrict result, const u32* old, int selection, int unused) {
  if (selection == kDword) return;
  const auto [offset, width] = field_of(selection);
  const u32 mask = bit_mask<u32>(width, offset), kept = unused == kPreserve ? ~mask : 0;
  if (unused == kSignExtend) {
    for (int lane = 0; lane < kLanes; ++lane) result[lane] = bit_field<i32>(result[lane], 0, width) << offset;
  } else {
    for (int lane = 0; lane < kLanes; ++lane) result[lane] = (result[lane] << offset & mask) | (old[lane] & kept);
  }
}

// The lane from which `lane` takes its first source under DPP, or -1.
int dpp_source(Modifier control, int n, int lane) {
  const int row = lane & ~15, place = lane & 15;
  switch (control) {
    case kQuadPerm:
      return (lane & ~3) | (n >> 2 * (lane & 3) & 3);
    case kRowShl:
      return place + n < 16 ? lane + n : -1;
    case kRowShr:
      return place >= n ? lane - n : -1;
    case kRowRor:
      return row | ((place - n) & 15);
    case kWaveShl:
      return lane < 63 ? lane + 1 : -1;
    case kWaveShr:
      return lane - 1;
    case kWaveRol:
      return (lane + 1) & 63;
    case kWaveRor:
      return (lane - 1) & 63;
    case kRowMirror:
      return lane ^ 15;
    case kRowHalfMirror:
      return lane ^ 7;
    case kRowBcast:
      return n == 15 ? row - 1 : lane >= 32 ? 31 : -1;
    default:
      return row | n;
  }
}

// Also removes from `written` the lanes that the masks leave out, and those with no source unless they are to read 0.
const u32* move_across_lanes(const Instruction& instruction, const u32* lanes, u64& written, LaneValues& room) {
  const auto control =
      static_cast<Modifier>(std::countr_zero(instruction.modifiers & modifier_range(kQuadPerm, kRowNewBcast)));
  if (registers_of(instruction.opcode->sources[0]) != 1) fault("an unknown modifier: DPP of 64 bits");
  const u64 active = written;
  u32 moved[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    const int from = dpp_source(control, instruction.get(control), lane);
    const bool has_source = from >= 0 && (active >> from & 1) != 0;
    const bool enabled = (instruction.get(kRowMask) >> lane / 16 & instruction.get(kBankMask) >> lane / 4 % 4 & 1) != 0;
    moved[lane] = has_source ? lanes[from] : 0;
    if (!enabled || (!has_source && !instruction.has(kBoundCtrl))) written &= ~(u64{1} << lane);
  }
  std::copy_n(moved, kLanes, room.words);
  return room.words;
}

bool picks_high_half(const Instruction& instruction, int place) {
  return (instruction.opcode->implicit & kReadsOpSel) == 0 && (instruction.get(kOpSel) >> place & 1) != 0;
}

void write_result(Wave& wave, const Instruction& instruction, u32* result, u64 written) {
  const Opcode& opcode = *instruction.opcode;
  const int reg = instruction.operands[0].first;
  if (instruction.has(kClamp)) clamp_to_unit_interval(result, opcode.result);
  if (instruction.has(kDstSel)) place_field(result, wave.v[reg], instruction.get(kDstSel), instruction.get(kDstUnused));
  if (opcode.keeps_half) {
    const int named_sources = opcode.arity - std::popcount(opcode.implicit);
    place_field(result, wave.v[reg], picks_high_half(instruction, named_sources) ? kWord1 : kWord0, kPreserve);
  }
  for (int i = 0; i < registers_of(opcode.result); ++i) wave.set_lanes(reg + i, result + i * kLanes, written);
}

template <class T>
void clamp_each(u32* lanes) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const T value = lane_value<T>(lanes, lane);
    set_lane_value<T>(lanes, lane, value > 1 ? 1 : value > 0 ? value : 0);
  }
}

}  // namespace

const u32* lanes_of(const Wave& wave, const Operand& operand, Type type, LaneValues& room) {
  if (operand.kind == Operand::kVector) return wave.v[operand.first];
  const u64 value = wave.uniform(operand, type);
  if (type == Type::kMask) {
    for (u64 lane = 0; lane < kLanes; ++lane) room.words[lane] = value >> lane & 1;
  } else {
    std::fill_n(room.words, kLanes, value);
    if (registers_of(type) == 2) std::fill_n(room.words + kLanes, kLanes, value >> 32);
  }
  return room.words;
}

const u32* with_sign_modifiers(const u32* lanes, Type type, bool abs, bool neg, LaneValues& room) {
  if (!abs && !neg) return lanes;
  const int top = (registers_of(type) - 1) * kLanes;
  const u32 sign = is_16_bit(type) ? 0x8000 : 0x80000000, kept = abs ? ~sign : ~0U, flipped = neg ? sign : 0;
  for (int i = 0; i < top; ++i) room.words[i] = lanes[i];
  for (int i = top; i < top + kLanes; ++i) room.words[i] = (lanes[i] & kept) ^ flipped;
  return room.words;
}

void clamp_to_unit_interval(u32* lanes, Type type) {
  if (type == Type::kF16) clamp_each<f16>(lanes);
  if (type == Type::kF32) clamp_each<float>(lanes);
}

void run_vector(Wave& wave, const Instruction& instruction) {
  const Opcode& opcode = *instruction.opcode;
  const int destinations = instruction.operand_count - opcode.arity;
  u64 written = wave.exec();
  LaneValues rooms[kMaxSources], result;
  const u32* sources[kMaxSources];
  for (int i = 0; i < opcode.arity; ++i) {
    const Operand& operand = instruction.operands[destinations + i];
    const u32* lanes = lanes_of(wave, operand, opcode.sources[i], rooms[i]);
    if (instruction.modifiers != 0) {
      if (i == 0 && instruction.has(kRowMask)) lanes = move_across_lanes(instruction, lanes, written, rooms[i]);
      if (i < 2)
        lanes = select_field(lanes, instruction.get(i == 0 ? kSrc0Sel : kSrc1Sel, kDword), operand.sext, rooms[i]);
      if (is_16_bit(opcode.sources[i]) && picks_high_half(instruction, i))
        lanes = select_field(lanes, kWord1, false, rooms[i]);
    }
    sources[i] = with_sign_modifiers(lanes, opcode.sources[i], operand.abs, operand.neg, rooms[i]);
  }

  opcode.lanes(result.words, sources);

  if (opcode.result != Type::kNone) write_result(wave, instruction, result.words, written);
  if (opcode.sets_flag) {
    u64 flags = 0;
    for (u64 lane = 0; lane < kLanes; ++lane) flags |= u64{result.words[kFlags + lane]} << lane;
    wave.set_uniform(instruction.operands[destinations - 1], flags & written);
  }
}

}  // namespace lkv::executor
