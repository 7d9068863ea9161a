// Turns a line of LLVM's disassembly into an Instruction. Any word that is not known here refuses the instruction.
#include <algorithm>
#include <charconv>
#include <optional>

#include "isa/table.hpp"
#include "machine/instruction.hpp"

namespace lkv::executor {
namespace {

using std::string_view;

// clang-format off
constexpr string_view kModifierNames[kModifierCount] = {
    "offset", "offset0", "offset1", "offen", "lds", "sc0", "sc1", "nt",
    "vmcnt", "lgkmcnt", "expcnt",
    "clamp", "op_sel", "op_sel_hi", "neg_lo", "neg_hi", "bitop3",
    "src0_sel", "src1_sel", "dst_sel", "dst_unused",
    "quad_perm", "row_shl", "row_shr", "row_ror", "wave_shl", "wave_shr", "wave_rol", "wave_ror", "row_mirror",
    "row_half_mirror", "row_bcast", "row_newbcast", "row_mask", "bank_mask", "bound_ctrl"};
// clang-format on
constexpr string_view kSelectionNames[] = {"BYTE_0", "BYTE_1", "BYTE_2", "BYTE_3", "WORD_0", "WORD_1", "DWORD"};
constexpr string_view kUnusedBitsNames[] = {"UNUSED_PAD", "UNUSED_SEXT", "UNUSED_PRESERVE"};

constexpr struct {
  string_view name;
  u16 first, count;
} kNamedRegisters[] = {{"vcc", kVcc, 2},   {"vcc_lo", kVcc, 1},   {"vcc_hi", kVcc + 1, 1},  {"m0", kM0, 1},
                       {"exec", kExec, 2}, {"exec_lo", kExec, 1}, {"exec_hi", kExec + 1, 1}};

template <size_t Count>
std::optional<i64> index_in(const string_view (&names)[Count], string_view name) {
  const auto found = std::find(names, names + Count, name);
  return found == names + Count ? std::nullopt : std::optional(found - names);
}

bool unwrap(string_view& word, string_view prefix, string_view suffix = "") {
  if (!word.starts_with(prefix) || !word.ends_with(suffix)) return false;
  word = word.substr(prefix.size(), word.size() - prefix.size() - suffix.size());
  return true;
}

string_view take_until(string_view& text, char separator) {
  const string_view head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(head.size() + 1, text.size()));
  return head;
}

template <class Number, class... Base>
std::optional<Number> parse_whole(string_view word, Base... base) {
  Number value{};
  const auto [end, error] = std::from_chars(word.begin(), word.end(), value, base...);
  return error == std::errc() && end == word.end() ? std::optional(value) : std::nullopt;
}

std::optional<i64> parse_integer(string_view word) {
  const int sign = unwrap(word, "-") ? -1 : 1;
  const int base = unwrap(word, "0x") ? 16 : 10;
  const auto value = parse_whole<i64>(word, base);
  return value ? std::optional(sign * *value) : std::nullopt;
}

bool parse_registers(string_view word, Operand& operand) {
  for (const auto& [name, first, count] : kNamedRegisters) {
    if (word != name) continue;
    operand.kind = Operand::kScalar, operand.first = first, operand.count = count;
    return true;
  }
  const bool is_agpr = unwrap(word, "a"), is_vector = is_agpr || unwrap(word, "v");
  if (!is_vector && !unwrap(word, "s")) return false;
  const bool is_range = unwrap(word, "[", "]");
  const auto first = parse_integer(take_until(word, ':')), last = is_range ? parse_integer(word) : first;
  if (!first || !last) return false;
  operand.kind = is_vector ? Operand::kVector : Operand::kScalar;
  operand.first = *first + (is_agpr ? kFirstAgpr : 0);
  operand.count = *last - *first + 1;
  return true;
}

bool parse_constant(string_view word, Operand& operand) {
  if (const auto integer = parse_integer(word)) {
    operand.kind = Operand::kInteger, operand.integer = *integer;
  } else if (const auto real = parse_whole<double>(word)) {
    operand.kind = Operand::kFloat, operand.real = *real;
  }
  return operand.kind != Operand::kOff;
}

std::optional<Operand> parse_operand(string_view word) {
  Operand operand;
  unwrap(word, "lit(", ")");
  if (word == "off" || parse_constant(word, operand)) return operand;
  operand.neg = unwrap(word, "-") || unwrap(word, "neg(", ")");
  operand.abs = unwrap(word, "|", "|");
  operand.sext = unwrap(word, "sext(", ")");
  return parse_registers(word, operand) || parse_constant(word, operand) ? std::optional(operand) : std::nullopt;
}

std::optional<i64> parse_value(Modifier modifier, string_view word, u32 first_word) {
  if (word.empty()) return 1;
  if (modifier == kDstUnused) return index_in(kUnusedBitsNames, word);
  if (modifier >= kSrc0Sel && modifier <= kDstSel) return index_in(kSelectionNames, word);
  if (word.starts_with("swizzle(")) return first_word & 0xffff;
  if (!unwrap(word, "[", "]")) return parse_integer(word);
  i64 packed = 0;
  for (int shift = 0; !word.empty(); shift += modifier == kQuadPerm ? 2 : 1) {
    const auto element = parse_integer(take_until(word, ','));
    if (!element) return std::nullopt;
    packed |= *element << shift;
  }
  return packed;
}

// "name", "name:value" or "name(value)".
bool parse_modifier(string_view word, u32 first_word, Instruction& instruction) {
  const string_view name = word.substr(0, word.find_first_of(":("));
  const auto index = index_in(kModifierNames, name);
  if (!index) return false;
  word.remove_prefix(name.size());
  if (!unwrap(word, ":")) unwrap(word, "(", ")");
  const auto value = parse_value(static_cast<Modifier>(*index), word, first_word);
  if (!value) return false;
  instruction.modifiers |= modifier_set(*index);
  instruction.values[*index] = *value;
  return true;
}

void append_implicit_operands(const Opcode& opcode, Instruction& instruction) {
  const auto append = [&](Implicit which, const Operand& operand) {
    if ((opcode.implicit & which) != 0) instruction.operands[instruction.operand_count++] = operand;
  };
  append(kReadsDestination, instruction.operands[0]);
  append(kReadsVcc, {.kind = Operand::kScalar, .first = kVcc, .count = 2});
  append(kReadsOpSel, {.kind = Operand::kInteger, .integer = instruction.get(kOpSel)});
  append(kReadsBitop3, {.kind = Operand::kInteger, .integer = instruction.get(kBitop3)});
}

// Returns why the instruction is refused, if it is.
std::string parse(Target target, string_view text, u32 first_word, Instruction& instruction) {
  string_view name = take_until(text, ' ');
  if (name == ".long") return format("%s has no such instruction", name_of(target));
  for (const string_view encoding : {"_e32", "_e64", "_sdwa", "_dpp"}) unwrap(name, "", encoding);
  // Saturating integer arithmetic has entries of its own.
  const Opcode* opcode = text.find(" clamp") != text.npos ? find_opcode(target, std::string(name) + " clamp") : nullptr;
  if (opcode == nullptr) opcode = find_opcode(target, std::string(name));
  if (opcode == nullptr) return "an unknown instruction";

  while (!text.empty()) {
    string_view word = take_until(text, ' ');
    unwrap(word, "", ",");
    if (const auto operand = parse_operand(word)) {
      instruction.operands[instruction.operand_count++] = *operand;
    } else if (!parse_modifier(word, first_word, instruction) || (instruction.modifiers & ~opcode->modifiers) != 0) {
      return "an unknown modifier or operand, " + std::string(word);
    }
  }
  append_implicit_operands(*opcode, instruction);
  const int destinations = (opcode->result != Type::kNone) + opcode->sets_flag;
  if (opcode->arity != 0 && instruction.operand_count != destinations + opcode->arity) return "unknown operands";
  instruction.opcode = opcode;
  instruction.fills_from = instruction.has(kToLds) ? kNoQueue : opcode->fills_from;
  return {};
}

}  // namespace

Instruction decode(Target target, string_view text, u64 address, u32 first_word) {
  Instruction instruction;
  instruction.text = text;
  instruction.address = address;
  instruction.refusal = parse(target, text, first_word, instruction);
  return instruction;
}

}  // namespace lkv::executor
