// The machine code inside this library. cmake/hip.cmake writes the table.
#pragma once

#include <span>
#include <string_view>

namespace lkv::hip {

struct CodeObject {
  std::string_view source;  // the .hip file's path in its library's folder, without the suffix: "ops/merge"
  std::string_view target;
  const void* image;  // an ELF file, which knows its own size
};

std::span<const CodeObject> code_objects();

}  // namespace lkv::hip
