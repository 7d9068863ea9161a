// Reads and writes of the LDS.
#include "isa/table.hpp"
#include "isa/transfer.hpp"
#include "machine/counts.hpp"

namespace lkv::executor {
namespace {

// An instruction has one address in each lane, or two, whose offsets count in `Stride` elements.
template <int Stride>
struct Addresses {
  static constexpr int kCount = Stride == 0 ? 1 : 2;
  u32 lanes[kCount][kLanes];
  LdsAccess accesses[kCount];

  Addresses(Wave& wave, const Instruction& instruction, const Operand& base) {
    const u32 bytes = instruction.opcode->bytes, ticket = wave.issue(kLdsQueue);
    for (int i = 0; i < kCount; ++i) {
      const u32 offset = instruction.get(kOffset) + instruction.get(i == 0 ? kOffset0 : kOffset1) * Stride * bytes;
      for (int lane = 0; lane < kLanes; ++lane) lanes[i][lane] = wave.v[base.first][lane] + offset;
      accesses[i] = {lanes[i], wave.exec(), bytes, kLdsQueue, ticket};
      if (wave.counts != nullptr)
        wave.counts->add_lds_access(wave.target, instruction, accesses[i], instruction.fills_from == kNoQueue);
    }
  }
};

template <int Stride>
void read(Wave& wave, const Instruction& instruction) {
  const Opcode opcode = *instruction.opcode;
  const Addresses<Stride> addresses(wave, instruction, instruction.operands[1]);
  int reg = instruction.operands[0].first;
  for (const LdsAccess& access : addresses.accesses) {
    const u8* lds = wave.lds->read(wave, access);
    for_each_lane(access.lanes, [&](int lane) { load_lane(wave, opcode, reg, lane, lds + access.addresses[lane]); });
    reg += opcode.bytes / 4;
  }
  wave.fill_later(instruction.operands[0], kLdsQueue, addresses.accesses[0].ticket);
}

template <int Stride>
void write(Wave& wave, const Instruction& instruction) {
  const Opcode opcode = *instruction.opcode;
  const Addresses<Stride> addresses(wave, instruction, instruction.operands[0]);
  const Operand* value = &instruction.operands[1];
  for (const LdsAccess& access : addresses.accesses) {
    u8* lds = wave.lds->write(wave, access);
    const int reg = value++->first;
    for_each_lane(access.lanes, [&](int lane) { store_lane(wave, opcode, reg, lane, lds + access.addresses[lane]); });
  }
}

void add_atomically(Wave& wave, const Instruction& instruction) {
  const Addresses<0> addresses(wave, instruction, instruction.operands[0]);
  u8* lds = wave.lds->write(wave, addresses.accesses[0], true);
  for_each_lane(wave.exec(), [&](int lane) {
    u32 sum = 0;
    std::memcpy(&sum, lds + addresses.lanes[0][lane], sizeof sum);
    sum += wave.v[instruction.operands[1].first][lane];
    std::memcpy(lds + addresses.lanes[0][lane], &sum, sizeof sum);
  });
}

// In each 16 lanes, the 8-byte pieces that they address join into rows of 16 elements, and lane i receives column i.
template <class Element>
void read_transposed(Wave& wave, const Instruction& instruction) {
  if (wave.exec() != kAllLanes) fault("inactive lanes: a transposing read needs them all");
  constexpr int kRows = 8 / sizeof(Element);
  const Addresses<0> addresses(wave, instruction, instruction.operands[1]);
  const u8* lds = wave.lds->read(wave, addresses.accesses[0]);
  u64 pieces[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) std::memcpy(&pieces[lane], lds + addresses.lanes[0][lane], 8);
  Element tiles[kLanes / 16][kRows][16];
  std::memcpy(tiles, pieces, sizeof tiles);

  u32 columns[2][kLanes] = {};
  for (int group = 0; group < kLanes / 16; ++group)
    for (int row = 0; row < kRows; ++row)
      for (int i = 0; i < 16; ++i)
        columns[2 * row / kRows][16 * group + i] |= u32{tiles[group][row][i]} << row * kBits<Element> % 32;
  std::memcpy(wave.v[instruction.operands[0].first], columns, sizeof columns);
  wave.fill_later(instruction.operands[0], kLdsQueue, addresses.accesses[0].ticket);
}

}  // namespace

void add_lds(Table& table) {
  const auto add_access = [&](const std::string& name, auto run, u8 bytes) -> Opcode& {
    const Queue fills_from = name.starts_with("ds_read") ? kLdsQueue : kNoQueue;
    return add(table, name,
               {.run = run, .modifiers = modifier_range(kOffset, kOffset1), .bytes = bytes, .fills_from = fills_from});
  };
  for (const int bits : {8, 16}) {
    add_access(format("ds_read_u%d", bits), read<0>, bits / 8);
    add_access(format("ds_read_i%d", bits), read<0>, bits / 8).is_signed = true;
    add_access(format("ds_write_b%d", bits), write<0>, bits / 8);
    add_access(format("ds_write_b%d_d16_hi", bits), write<0>, bits / 8).high_half = true;
  }
  for (const int bits : {32, 64, 96, 128}) {
    add_access(format("ds_read_b%d", bits), read<0>, bits / 8);
    add_access(format("ds_write_b%d", bits), write<0>, bits / 8);
  }
  for (const int bits : {32, 64}) {
    add_access(format("ds_read2_b%d", bits), read<1>, bits / 8);
    add_access(format("ds_write2_b%d", bits), write<1>, bits / 8);
    add_access(format("ds_read2st64_b%d", bits), read<64>, bits / 8);
    add_access(format("ds_write2st64_b%d", bits), write<64>, bits / 8);
  }
  add_access("ds_add_u32", add_atomically, 4);
  add_access("ds_read_b64_tr_b16", read_transposed<u16>, 8);
  add_access("ds_read_b64_tr_b8", read_transposed<u8>, 8);
}

}  // namespace lkv::executor
