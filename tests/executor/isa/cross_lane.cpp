// Instructions that move values between lanes, or depend on a lane's number. DPP is in vector.cpp.
#include "isa/vector.hpp"
#include "machine/wave.hpp"

namespace lkv::executor {
namespace {

void read_first_lane(Wave& wave, const Instruction& instruction) {
  const int lane = std::countr_zero(wave.exec()) % kLanes;
  wave.set_uniform(instruction.operands[0], wave.v[instruction.operands[1].first][lane]);
}

int named_lane(const Wave& wave, const Instruction& instruction) {
  return wave.uniform(instruction.operands[2], Type::kB32) % kLanes;
}

void read_lane(Wave& wave, const Instruction& instruction) {
  wave.set_uniform(instruction.operands[0], wave.v[instruction.operands[1].first][named_lane(wave, instruction)]);
}

void write_lane(Wave& wave, const Instruction& instruction) {
  wave.v[instruction.operands[0].first][named_lane(wave, instruction)] =
      wave.uniform(instruction.operands[1], Type::kB32);
}

void swap_registers(Wave& wave, const Instruction& instruction) {
  u32 *first = wave.v[instruction.operands[0].first], *second = wave.v[instruction.operands[1].first];
  for_each_lane(wave.exec(), [&](int lane) { std::swap(first[lane], second[lane]); });
}

// The first register's odd groups of lanes change places with the second's even ones.
template <int Group>
void swap_groups(Wave& wave, const Instruction& instruction) {
  if (wave.exec() != kAllLanes) fault("inactive lanes: what this instruction does with them is not confirmed");
  u32 *first = wave.v[instruction.operands[0].first], *second = wave.v[instruction.operands[1].first];
  for (int lane = 0; lane < kLanes; ++lane)
    if ((lane & Group) != 0) std::swap(first[lane], second[lane - Group]);
}

template <int FirstLane>
void count_lower_lanes(u32* result, const u32* const* sources) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const u64 lower = ((u64{1} << lane) - 1) >> FirstLane;
    result[lane] = std::popcount(sources[0][lane] & lower) + sources[1][lane];
  }
}

// These go through the LDS's crossbar, and so need a wait, but touch no memory. An inactive lane gives 0.
void deliver(Wave& wave, const Instruction& instruction, const u32* values) {
  wave.set_lanes(instruction.operands[0].first, values, wave.exec());
  wave.fill_later(instruction.operands[0], kLdsQueue, wave.issue(kLdsQueue));
}

u32 value_if_active(const Wave& wave, const Operand& operand, u32 lane) {
  return (wave.exec() >> lane & 1) != 0 ? wave.v[operand.first][lane] : 0;
}

u32 addressed_lane(const Wave& wave, const Instruction& instruction, int lane) {
  return (wave.v[instruction.operands[1].first][lane] + instruction.get(kOffset)) / 4 % kLanes;
}

void pull(Wave& wave, const Instruction& instruction) {
  u32 values[kLanes];
  for (int lane = 0; lane < kLanes; ++lane)
    values[lane] = value_if_active(wave, instruction.operands[2], addressed_lane(wave, instruction, lane));
  deliver(wave, instruction, values);
}

void push(Wave& wave, const Instruction& instruction) {
  u32 values[kLanes] = {};
  for_each_lane(wave.exec(), [&](int lane) {
    values[addressed_lane(wave, instruction, lane)] = wave.v[instruction.operands[2].first][lane];
  });
  deliver(wave, instruction, values);
}

// The pattern is a permutation of each four lanes, or masks to and, or and xor with the lane's number among 32.
void swizzle(Wave& wave, const Instruction& instruction) {
  const u32 pattern = instruction.get(kOffset);
  if (pattern >= 0xc000) fault("an unknown modifier: this swizzle's mode");
  u32 values[kLanes];
  for (u32 lane = 0; lane < kLanes; ++lane) {
    const u32 in_quad = (lane & ~3) | (pattern >> 2 * (lane & 3) & 3);
    const u32 by_masks = (lane & 32) | ((((lane & pattern) | pattern >> 5) ^ pattern >> 10) & 31);
    values[lane] = value_if_active(wave, instruction.operands[1], pattern >= 0x8000 ? in_quad : by_masks);
  }
  deliver(wave, instruction, values);
}

}  // namespace

void add_cross_lane(Table& table) {
  add(table, "v_readfirstlane_b32", {read_first_lane});
  add(table, "v_readlane_b32", {read_lane});
  add(table, "v_writelane_b32", {write_lane});
  add(table, "v_swap_b32", {swap_registers});
  add(table, "v_permlane16_swap_b32", {swap_groups<16>});
  add(table, "v_permlane32_swap_b32", {swap_groups<32>});
  add_alias(table, "v_mbcnt_lo_u32_b32", "v_bcnt_u32_b32").lanes = count_lower_lanes<0>;
  add_alias(table, "v_mbcnt_hi_u32_b32", "v_bcnt_u32_b32").lanes = count_lower_lanes<32>;
  add(table, "ds_bpermute_b32", {.run = pull, .modifiers = modifier_set(kOffset), .fills_from = kLdsQueue});
  add_alias(table, "ds_permute_b32", "ds_bpermute_b32").run = push;
  add_alias(table, "ds_swizzle_b32", "ds_bpermute_b32").run = swizzle;
}

}  // namespace lkv::executor
