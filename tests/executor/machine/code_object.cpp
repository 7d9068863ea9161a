#include "machine/code_object.hpp"

#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

namespace lkv::executor {
namespace {

constexpr int kAbiOfVersion5 = 3, kMachineGfx942 = 0x4c, kMachineGfx950 = 0x4f;

template <class T>
T read_at(const void* base, u64 offset) {
  T value;
  std::memcpy(&value, static_cast<const u8*>(base) + offset, sizeof value);
  return value;
}

Target target_of(const void* elf) {
  if (std::memcmp(elf, ELFMAG, SELFMAG) != 0) fault("the image is not a bare ELF file");
  const auto header = read_at<Elf64_Ehdr>(elf, 0);
  if (header.e_machine != EM_AMDGPU || header.e_ident[EI_ABIVERSION] != kAbiOfVersion5)
    fault("the image is not an AMD code object of version 5");
  const u32 machine = header.e_flags & 0xff;
  if (machine != kMachineGfx942 && machine != kMachineGfx950) fault("the code is for neither gfx942 nor gfx950");
  return machine == kMachineGfx950 ? Target::kGfx950 : Target::kGfx942;
}

// The metadata is MessagePack with sorted keys, so a kernel's limit is the last one before its symbol.
u32 max_threads_of(const std::string& file, const std::string& symbol) {
  const std::string key = ".max_flat_workgroup_size";
  const char length = static_cast<char>(symbol.size());
  const std::string head =
      symbol.size() < 32 ? std::string{static_cast<char>(0xa0 | length)} : std::string{'\xd9', length};
  const size_t entry = file.find(".symbol" + head + symbol);
  if (entry == std::string::npos) fault("%s has no metadata", symbol.c_str());
  const auto* value = reinterpret_cast<const u8*>(&file[file.rfind(key, entry) + key.size()]);
  return value[0] == 0xcd ? value[1] << 8 | value[2] : value[value[0] == 0xcc];
}

std::vector<u8> image_of(const void* elf) {
  const auto header = read_at<Elf64_Ehdr>(elf, 0);
  std::vector<u8> image;
  for (int i = 0; i < header.e_phnum; ++i) {
    const auto segment = read_at<Elf64_Phdr>(elf, header.e_phoff + i * sizeof(Elf64_Phdr));
    if (segment.p_type != PT_LOAD) continue;
    image.resize(segment.p_vaddr + segment.p_memsz);  // segments come in the order of their addresses
    std::memcpy(&image[segment.p_vaddr], static_cast<const u8*>(elf) + segment.p_offset, segment.p_filesz);
  }
  return image;
}

Kernel read_descriptor(const void* descriptor) {
  Kernel kernel;
  kernel.lds_bytes = read_at<u32>(descriptor, 0);
  kernel.scratch_bytes = read_at<u32>(descriptor, 4);
  kernel.argument_bytes = read_at<u32>(descriptor, 8);
  kernel.rsrc1 = read_at<u32>(descriptor, 48);
  kernel.rsrc2 = read_at<u32>(descriptor, 52);
  kernel.user_sgpr_kinds = read_at<u16>(descriptor, 56) & 0x7f;
  return kernel;
}

}  // namespace

CodeObject::CodeObject(const void* elf) : target(target_of(elf)), image(image_of(elf)) {
  const auto header = read_at<Elf64_Ehdr>(elf, 0);
  file_.assign(static_cast<const char*>(elf), header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr));

  const auto section = [&](u64 i) { return read_at<Elf64_Shdr>(elf, header.e_shoff + i * sizeof(Elf64_Shdr)); };
  for (int i = 0; i < header.e_shnum; ++i) {
    const Elf64_Shdr table = section(i);
    if (table.sh_type == SHT_RELA) fault("the code object needs relocation");
    if (table.sh_type != SHT_DYNSYM) continue;
    for (u64 at = 0; at < table.sh_size; at += sizeof(Elf64_Sym)) {
      const auto symbol = read_at<Elf64_Sym>(elf, table.sh_offset + at);
      const std::string name = &file_[section(table.sh_link).sh_offset + symbol.st_name];
      if (!name.ends_with(".kd")) continue;
      const Elf64_Shdr home = section(symbol.st_shndx);
      Kernel& kernel = kernels.emplace_back(read_descriptor(&file_[home.sh_offset + symbol.st_value - home.sh_addr]));
      kernel.owner = this;
      kernel.name = name.substr(0, name.size() - 3);
      kernel.max_threads = max_threads_of(file_, name);
    }
  }
}

std::vector<Instruction> CodeObject::disassemble(const std::string& kernel) const {
  const int file = memfd_create("code object", 0);  // which the disassembler inherits
  const bool written = write(file, file_.data(), file_.size()) == std::ssize(file_);
  const std::string command =
      format("'%s' --disassemble-symbols='%s' /proc/self/fd/%d", LATENTKV_OBJDUMP, kernel.c_str(), file);
  FILE* listing = written ? popen(command.c_str(), "r") : nullptr;  // NOLINT(bugprone-command-processor)
  close(file);

  std::vector<Instruction> program;
  for (char line[512]; listing != nullptr && std::fgets(line, sizeof line, listing) != nullptr;) {
    char* comment = std::strstr(line, "//");  // "\ttext // address: encoding"
    if (line[0] != '\t' || comment == nullptr) continue;
    std::string_view text(line + 1, comment);
    while (text.ends_with(' ')) text.remove_suffix(1);
    const u64 address = std::strtoull(comment + 2, &comment, 16);
    program.push_back(decode(target, text, address, std::strtoul(comment + 1, nullptr, 16)));
  }
  if (listing == nullptr || pclose(listing) != 0 || program.empty()) fault("this failed: %s", command.c_str());
  return program;
}

const std::vector<Instruction>& Kernel::program() const {
  if (decoded.empty()) decoded = owner->disassemble(name);
  return decoded;
}

std::string Kernel::refusal() const {
  constexpr u16 kArgumentPointer = 8;
  constexpr u32 kFloatModeBits = 0x00aff000;
  constexpr u32 kDefaultFloatMode = 0x00af0000;  // IEEE, round to nearest, subnormals kept, and NaN clamped to 0
  if (scratch_bytes != 0) return format("it uses %u bytes of scratch memory", scratch_bytes);
  if ((user_sgpr_kinds & ~kArgumentPointer) != 0) return "it asks for more than the pointer to its arguments";
  if ((rsrc1 & kFloatModeBits) != kDefaultFloatMode) return "its floating-point mode is not the default";
  return {};
}

}  // namespace lkv::executor
