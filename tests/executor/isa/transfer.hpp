// Moves one lane's bytes between memory and its registers, for the LDS's instructions and global memory's alike.
#pragma once

#include "isa/bits.hpp"
#include "machine/wave.hpp"

namespace lkv::executor {

inline void load_lane(Wave& wave, const Opcode& opcode, int reg, int lane, const u8* from) {
  if (opcode.bytes >= 4) {
    for (int i = 0, count = opcode.bytes / 4; i < count; ++i) std::memcpy(&wave.v[reg + i][lane], from + 4 * i, 4);
  } else {
    const u32 value = opcode.bytes == 1 ? from[0] : from[0] | from[1] << 8;
    wave.v[reg][lane] = opcode.is_signed ? bit_field<i32>(value, 0, 8 * opcode.bytes) : value;
  }
}

inline void store_lane(const Wave& wave, const Opcode& opcode, int reg, int lane, u8* to) {
  if (opcode.bytes >= 4) {
    for (int i = 0, count = opcode.bytes / 4; i < count; ++i) std::memcpy(to + 4 * i, &wave.v[reg + i][lane], 4);
  } else {
    const u32 value = wave.v[reg][lane] >> (opcode.high_half ? 16 : 0);
    to[0] = value;
    if (opcode.bytes == 2) to[1] = value >> 8;
  }
}

}  // namespace lkv::executor
