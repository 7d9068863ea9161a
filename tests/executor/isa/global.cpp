// Loads, stores and atomics on global memory. There are no caches here, so their modifiers change nothing.
#include <algorithm>

#include "isa/table.hpp"
#include "isa/transfer.hpp"
#include "machine/coherence.hpp"
#include "machine/counts.hpp"
#include "machine/memory.hpp"

namespace lkv::executor {
namespace {

constexpr u64 kGlobalModifiers = modifier_set(kOffset, kSc0, kSc1, kNonTemporal);

// Where each active lane's bytes are. A lane beyond a buffer's end has none: it reads zeros, and writes nothing.
struct Places {
  u8* lanes[kLanes];
};

// The address is a pair of vector registers, or else a scalar pair plus a vector register.
void find_global(Wave& wave, const Instruction& instruction, const Operand& vector, Places& places) {
  const Operand& base = instruction.operands[instruction.operand_count - 1];
  const bool has_base = base.kind == Operand::kScalar;
  const u64 uniform = (has_base ? wave.pair(base.first) : 0) + instruction.get(kOffset);
  const u32 bytes = instruction.opcode->bytes;
  for_each_lane(wave.exec(), [&](int lane) {
    const u64 high = has_base ? 0 : wave.v[vector.first + 1][lane];
    places.lanes[lane] = wave.memory->at(uniform + (high << 32 | wave.v[vector.first][lane]), bytes, lane);
  });
}

// The last operands are a vector offset, a descriptor and a scalar offset.
void find_in_buffer(Wave& wave, const Instruction& instruction, Places& places) {
  const Operand* last = &instruction.operands[instruction.operand_count - 1];
  const u64 base = wave.pair(last[-1].first), size = wave.s[last[-1].first + 2];
  const u64 scalar_offset = static_cast<u32>(wave.uniform(*last, Type::kB32));
  if (base >> 48 != 0) fault("unknown operands: a buffer with a stride");
  const u32 bytes = instruction.opcode->bytes;
  for_each_lane(wave.exec(), [&](int lane) {
    const u64 offset = (instruction.has(kOffen) ? wave.v[last[-2].first][lane] : 0) + u64(instruction.get(kOffset));
    if (offset < size && offset + scalar_offset + bytes > size)
      fault("a stray address: lane %d is partly, or only by its scalar offset, beyond the buffer's end", lane);
    places.lanes[lane] = offset < size ? wave.memory->at(base + scalar_offset + offset, bytes, lane) : nullptr;
  });
}

Places find_places(Wave& wave, const Instruction& instruction, int address_operand) {
  Places places;
  if (instruction.text.starts_with("buffer_")) {
    find_in_buffer(wave, instruction, places);
  } else {
    find_global(wave, instruction, instruction.operands[address_operand], places);
  }
  return places;
}

const u8* bytes_or_zeros(const u8* place) {
  static constexpr u8 kZeros[16] = {};
  return place != nullptr ? place : kZeros;
}

u32 issue(Wave& wave, u32 read_per_lane, u32 written_per_lane) {
  const u32 ticket = wave.issue(kVectorMemoryQueue);
  if (Counts* counts = wave.counts) {
    const u64 lanes = std::popcount(wave.exec());
    counts->global_bytes_read += lanes * read_per_lane;
    counts->global_bytes_written += lanes * written_per_lane;
    const auto requested = [&](u32 until) -> u64& {
      return wave.bytes_requested[until % std::size(wave.bytes_requested)];
    };
    requested(ticket) = requested(ticket - 1) + lanes * read_per_lane;
    const u64 in_flight = requested(ticket) - requested(wave.queues[kVectorMemoryQueue].retired);
    counts->peak_bytes_in_flight = std::max(counts->peak_bytes_in_flight, in_flight);
  }
  return ticket;
}

u32 issue_load(Wave& wave, const Places& places, u32 bytes) {
  for_each_lane(wave.exec(), [&](int lane) {
    if (places.lanes[lane] == nullptr) return;
    wave.writers->check_load(places.lanes[lane], bytes, false);
    if (wave.counts == nullptr) return;
    wave.counts->add_line_read(places.lanes[lane]);
    wave.counts->add_line_read(places.lanes[lane] + bytes - 1);
  });
  return issue(wave, bytes, 0);
}

// The lanes' bytes go side by side, from M0 plus the instruction's offset on.
void load_to_lds(Wave& wave, const Instruction& instruction) {
  const u32 bytes = instruction.opcode->bytes;
  const Places places = find_places(wave, instruction, 0);
  u32 addresses[kLanes];
  for (u32 lane = 0; lane < kLanes; ++lane) addresses[lane] = wave.s[kM0] + instruction.get(kOffset) + lane * bytes;
  u8* lds = wave.lds->write(wave, {addresses, wave.exec(), bytes, kVectorMemoryQueue, issue_load(wave, places, bytes)});
  for_each_lane(wave.exec(),
                [&](int lane) { std::memcpy(lds + addresses[lane], bytes_or_zeros(places.lanes[lane]), bytes); });
}

void load(Wave& wave, const Instruction& instruction) {
  if (instruction.has(kToLds)) return load_to_lds(wave, instruction);
  const Opcode opcode = *instruction.opcode;
  const Places places = find_places(wave, instruction, 1);
  const int reg = instruction.operands[0].first;
  for_each_lane(wave.exec(), [&](int lane) { load_lane(wave, opcode, reg, lane, bytes_or_zeros(places.lanes[lane])); });
  wave.fill_later(instruction.operands[0], kVectorMemoryQueue, issue_load(wave, places, opcode.bytes));
}

template <int ValueOperand>
void store(Wave& wave, const Instruction& instruction) {
  const Opcode opcode = *instruction.opcode;
  const Places places = find_places(wave, instruction, 0);
  const int reg = instruction.operands[ValueOperand].first;
  for_each_lane(wave.exec(), [&](int lane) {
    if (places.lanes[lane] == nullptr) return;
    store_lane(wave, opcode, reg, lane, places.lanes[lane]);
    wave.writers->record_store(places.lanes[lane], opcode.bytes);
  });
  issue(wave, 0, opcode.bytes);
}

// With sc0, a first operand receives the old value. The arithmetic is that of a vector instruction.
void atomic(Wave& wave, const Instruction& instruction) {
  const int returns = instruction.has(kSc0);
  const Places places = find_places(wave, instruction, returns);
  u32 old[kLanes] = {}, combined[kLanes];
  const u32* sources[] = {wave.v[instruction.operands[returns + 1].first], old};
  for_each_lane(wave.exec(), [&](int lane) {
    std::memcpy(&old[lane], places.lanes[lane], 4);
    instruction.opcode->lanes(combined, sources);
    std::memcpy(places.lanes[lane], &combined[lane], 4);
  });
  const u32 ticket = issue(wave, 4, 4);
  if (returns == 0) return;
  wave.set_lanes(instruction.operands[0].first, old, wave.exec());
  wave.fill_later(instruction.operands[0], kVectorMemoryQueue, ticket);
}

void load_scalars(Wave& wave, const Instruction& instruction) {
  const Operand &destination = instruction.operands[0], &offset = instruction.operands[2];
  const u64 base = wave.pair(instruction.operands[1].first), more = wave.uniform(offset, Type::kU64);
  if (base % 4 != 0) fault("a misaligned address: a scalar load's base is %#lx", base);
  const u32 bytes = 4 * destination.count;
  const u8* place = wave.memory->at(base + more + instruction.get(kOffset), bytes, 0);
  wave.writers->check_load(place, bytes, true);
  std::memcpy(&wave.s[destination.first], place, bytes);
  for (int i = 0; i < destination.count; ++i) wave.loading_scalars.set(destination.first + i);
}

void add_transfers(Table& table, const char* kind, u64 modifiers, decltype(Opcode::run) run_store) {
  const auto add_load = [&](const char* size, u8 bytes) -> Opcode& {
    return add(table, format("%s_load_%s", kind, size),
               {.run = load, .modifiers = modifiers, .bytes = bytes, .fills_from = kVectorMemoryQueue});
  };
  const auto add_store = [&](const char* size, u8 bytes) -> Opcode& {
    return add(table, format("%s_store_%s", kind, size), {.run = run_store, .modifiers = modifiers, .bytes = bytes});
  };
  add_load("ubyte", 1), add_load("sbyte", 1).is_signed = true;
  add_load("ushort", 2), add_load("sshort", 2).is_signed = true;
  add_store("byte", 1), add_store("byte_d16_hi", 1).high_half = true;
  add_store("short", 2), add_store("short_d16_hi", 2).high_half = true;
  u8 bytes = 0;
  for (const char* size : {"dword", "dwordx2", "dwordx3", "dwordx4"}) {
    bytes += 4;
    add_load(size, bytes), add_store(size, bytes);
  }
}

}  // namespace

void add_global(Table& table, Target target) {
  add_transfers(table, "global", kGlobalModifiers, store<1>);
  // A flat address is always global, since the operand that gives the LDS's window is refused.
  add_transfers(table, "flat", kGlobalModifiers, store<1>);
  add_transfers(table, "buffer", kGlobalModifiers | modifier_set(kOffen), store<0>);
  for (const u8 bytes : {4, 16}) {
    if (bytes == 16 && target != Target::kGfx950) continue;
    const std::string size = bytes == 4 ? "dword" : "dwordx4";
    add(table, "global_load_lds_" + size, {.run = load_to_lds, .modifiers = kGlobalModifiers, .bytes = bytes});
    add_alias(table, "buffer_load_" + size, "buffer_load_" + size).modifiers |= modifier_set(kToLds);
  }

  constexpr const char* kAtomics[][2] = {{"swap", "v_mov_b32"}, {"add", "v_add_u32"},  {"or", "v_or_b32"},
                                         {"and", "v_and_b32"},  {"umax", "v_max_u32"}, {"umin", "v_min_u32"},
                                         {"smax", "v_max_i32"}, {"smin", "v_min_i32"}};
  for (const auto& [name, arithmetic] : kAtomics) {
    Opcode& opcode = add_alias(table, format("global_atomic_%s", name), arithmetic);
    opcode = {.run = atomic, .modifiers = kGlobalModifiers, .lanes = opcode.lanes, .bytes = 4};
  }

  add(table, "buffer_wbl2", {[](Wave& wave, const Instruction&) { issue(wave, 0, 0); }, modifier_set(kSc0, kSc1)});
  add_alias(table, "buffer_inv", "buffer_wbl2");
  for (const char* size : {"", "x2", "x4", "x8", "x16"})
    add(table, format("s_load_dword%s", size), {load_scalars, modifier_set(kOffset)});
}

}  // namespace lkv::executor
