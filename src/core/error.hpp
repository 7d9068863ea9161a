// Failures travel as exceptions inside the library, and become a status and a message at the C ABI.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "latentkv/latentkv.h"

namespace lkv {

class Failure : public std::runtime_error {
 public:
  Failure(lkv_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  [[nodiscard]] lkv_status status() const { return status_; }

 private:
  lkv_status status_;
};

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

// A message names the argument, its value and what is allowed.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(lkv_status status, const Parts&... parts) {
  throw Failure(status, text(parts...));
}

}  // namespace lkv
