// From a format's run-time name to its type.
#pragma once

#include <type_traits>

#include "core/views.hpp"

namespace lkv::cuda {

struct Bf16;
struct Fp16;
struct Fp8;
struct Fp8DsMla;
struct Mxfp4;
struct Mxfp4Rope16;

// Calls use(std::type_identity<the format's type>). fp32 has none: it is refused before this.
template <class Use>
void with_format(Format format, Use use) {
  if (format == Format::kBf16) use(std::type_identity<Bf16>{});
  if (format == Format::kFp16) use(std::type_identity<Fp16>{});
  if (format == Format::kFp8) use(std::type_identity<Fp8>{});
  if (format == Format::kFp8DsMla) use(std::type_identity<Fp8DsMla>{});
  if (format == Format::kMxfp4) use(std::type_identity<Mxfp4>{});
  if (format == Format::kMxfp4Rope16) use(std::type_identity<Mxfp4Rope16>{});
}

}  // namespace lkv::cuda
