// A wave's registers, and what it still has to wait for.
//
// A load takes effect at once, and gives its destination a ticket. Touching a register whose ticket no s_waitcnt has
// covered is a fault, so a missing wait shows whether or not it would change a result.
#pragma once

#include <bitset>
#include <cstring>

#include "machine/instruction.hpp"

namespace lkv::executor {

class Lds;
class GlobalMemory;
class Writers;
struct Counts;

struct Tickets {
  u32 issued = 0, retired = 0;

  void wait_until_left(u32 count) {
    if (issued - retired > count) retired = issued - count;
  }
};

struct Wave {
  enum State { kRunning, kAtBarrier, kEnded };

  alignas(64) u32 v[kVectorRegisters][kLanes];
  u32 s[kScalarRegisters];
  bool scc;

  Target target;
  int index;  // in its block
  State state;
  u64 jump;   // the address of the next instruction after a taken branch, else 0
  u64 image;  // where the code object lies
  Lds* lds;
  GlobalMemory* memory;
  Writers* writers;
  Counts* counts;  // none unless they are asked for

  Tickets queues[2];
  u32 register_tickets[2][kVectorRegisters];
  std::bitset<kScalarRegisters> loading_scalars;
  u64 bytes_requested[64];  // by all vector memory operations up to a ticket, for the last 64 tickets

  [[nodiscard]] u64 pair(int first) const { return s[first] | u64{s[first + 1]} << 32; }
  void set_pair(int first, u64 value) { s[first] = value, s[first + 1] = value >> 32; }
  [[nodiscard]] u64 exec() const { return pair(kExec); }

  // The value of a scalar register or a constant.
  [[nodiscard]] u64 uniform(const Operand& operand, Type type) const {
    if (operand.kind != Operand::kScalar) return operand.constant(type);
    return operand.count == 2 ? pair(operand.first) : s[operand.first];
  }

  void set_uniform(const Operand& operand, u64 value) {
    s[operand.first] = value;
    if (operand.count == 2) s[operand.first + 1] = value >> 32;
  }

  void set_lanes(int reg, const u32* __restrict values, u64 mask) {
    if (mask == kAllLanes) {
      std::memcpy(v[reg], values, sizeof v[reg]);
    } else {
      for_each_lane(mask, [&](int lane) { v[reg][lane] = values[lane]; });
    }
  }

  // The hardware stalls rather than let a counter overflow, which retires the oldest operation.
  u32 issue(Queue queue) {
    Tickets& tickets = queues[queue];
    ++tickets.issued;
    tickets.wait_until_left(queue == kLdsQueue ? 15 : 63);
    return tickets.issued;
  }

  void fill_later(const Operand& destination, Queue queue, u32 ticket) {
    for (int i = 0; i < destination.count; ++i) register_tickets[queue][destination.first + i] = ticket;
  }
};

}  // namespace lkv::executor
