#include "isa/table.hpp"

#include <unordered_map>

namespace lkv::executor {

// The disassembler decodes only what a target has, so the tables differ only where meanings do.
struct Table {
  std::unordered_map<std::string, Opcode> opcodes;

  explicit Table(Target target) {
    add_control(*this);
    add_scalar(*this);
    add_integer(*this);
    add_float(*this);
    add_comparisons(*this);
    add_conversions(*this, target);
    add_packed(*this);
    add_cross_lane(*this);
    add_matrix(*this);
    add_lds(*this);
    add_global(*this, target);
  }
};

Opcode& add(Table& table, std::string_view name, const Opcode& opcode) {
  return table.opcodes[std::string(name)] = opcode;
}

Opcode& add_alias(Table& table, std::string_view name, std::string_view original) {
  return add(table, name, table.opcodes.at(std::string(original)));
}

const Opcode* find_opcode(Target target, const std::string& name) {
  static const Table gfx942(Target::kGfx942), gfx950(Target::kGfx950);
  const auto& opcodes = (target == Target::kGfx950 ? gfx950 : gfx942).opcodes;
  const auto found = opcodes.find(name);
  return found == opcodes.end() ? nullptr : &found->second;
}

}  // namespace lkv::executor
