#include "machine/coherence.hpp"

#include <algorithm>

namespace lkv::executor {
namespace {

constexpr u64 kPageBytes = 4096;

template <class Visit>
void for_each_page(const u8* place, u32 bytes, Visit visit) {
  for (u64 at = reinterpret_cast<u64>(place), end = at + bytes; at < end;) {
    const u64 count = std::min(end - at, kPageBytes - at % kPageBytes);
    visit(at / kPageBytes, at % kPageBytes, count);
    at += count;
  }
}

}  // namespace

void Writers::record_store(const u8* place, u32 bytes) {
  for_each_page(place, bytes, [&](u64 page, u64 first, u64 count) {
    std::fill_n(&pages_.try_emplace(page, kPageBytes).first->second[first], count, running_);
  });
}

void Writers::check_load(const u8* place, u32 bytes, bool is_scalar) const {
  for_each_page(place, bytes, [&](u64 page, u64 first, u64 count) {
    const auto found = pages_.find(page);
    for (u64 i = first; found != pages_.end() && i < first + count; ++i) {
      const u32 writer = found->second[i];
      if (writer != 0 && (is_scalar || writer != running_))
        fault("a load that may be stale: block %u stored to %p in this launch", writer - 1,
              static_cast<const void*>(place));
    }
  });
}

}  // namespace lkv::executor
