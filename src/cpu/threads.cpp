#include "cpu/threads.hpp"

#include <omp.h>

#include <atomic>

namespace lkv::cpu {
namespace {

std::atomic<int>& requested_threads() {
  static std::atomic<int> count{0};
  return count;
}

}  // namespace

void set_threads(int threads) { requested_threads() = threads; }

int threads() {
  const int requested = requested_threads();
  return requested > 0 ? requested : omp_get_max_threads();
}

}  // namespace lkv::cpu
