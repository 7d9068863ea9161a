#include "machine/basics.hpp"

#include <cstdarg>
#include <cstdio>

namespace lkv::executor {
namespace {

std::string format_list(const char* pattern, va_list values) {
  char text[2048];
  std::vsnprintf(text, sizeof text, pattern, values);
  return text;
}

}  // namespace

std::string format(const char* pattern, ...) {
  va_list values;
  va_start(values, pattern);
  std::string text = format_list(pattern, values);
  va_end(values);
  return text;
}

void fault(const char* pattern, ...) {
  va_list values;
  va_start(values, pattern);
  const std::string text = format_list(pattern, values);
  va_end(values);
  throw Fault(text);
}

}  // namespace lkv::executor
