// What each of the tests' kernels takes.
#pragma once

#include <cstdint>

struct Arguments {
  const uint32_t* in;
  uint32_t* out;
  int64_t number;
};
