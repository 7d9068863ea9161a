// How the host learns, without asking the runtime, that a stream has come to some point.
#pragma once

#include <cstdint>

namespace lkv::hip {

struct Ticket {
  uint64_t* served = nullptr;  // in the host's memory
  uint64_t number = 0;
};

}  // namespace lkv::hip
