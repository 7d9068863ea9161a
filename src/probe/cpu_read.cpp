// A threaded read of memory, with no other work.
#include <array>
#include <cstring>

#include "probe.h"

#ifdef __x86_64__
#define LKV_WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define LKV_WIDEST_VECTORS
#endif

namespace {

constexpr size_t kLineBytes = 64;
constexpr size_t kLineWords = kLineBytes / sizeof(uint64_t);

// The hardware prefetcher follows each stream on its own, so on most cores several streams keep more lines in flight.
constexpr std::array<size_t, 3> kStreams = {1, 4, 8};

inline void fold_line(std::array<uint64_t, kLineWords>& folded, const char* line) {
  for (size_t i = 0; i < kLineWords; ++i) {
    uint64_t word = 0;
    std::memcpy(&word, line + (i * sizeof word), sizeof word);
    folded[i] ^= word;
  }
}

LKV_WIDEST_VECTORS uint64_t fold_lines(const char* data, size_t lines, size_t streams) {
  std::array<uint64_t, kLineWords> folded{};
  const size_t stream_lines = lines / streams;
  for (size_t line = 0; line < stream_lines; ++line) {
    for (size_t stream = 0; stream < streams; ++stream) {
      fold_line(folded, data + (((stream * stream_lines) + line) * kLineBytes));
    }
  }
  for (size_t line = stream_lines * streams; line < lines; ++line) fold_line(folded, data + (line * kLineBytes));

  uint64_t checksum = 0;
  for (const uint64_t word : folded) checksum ^= word;
  return checksum;
}

}  // namespace

int lkv_probe_cpu_read_variants() { return static_cast<int>(kStreams.size()); }

uint64_t lkv_probe_cpu_read(int variant, const void* data, size_t bytes, int threads) {
  const size_t lines = bytes / kLineBytes;
  const size_t streams = kStreams[static_cast<size_t>(variant) % kStreams.size()];
  uint64_t checksum = 0;
  const auto shares = static_cast<size_t>(threads);
#pragma omp parallel for num_threads(threads) schedule(static) reduction(^ : checksum)
  for (size_t share = 0; share < shares; ++share) {
    const size_t first = lines * share / shares;
    const size_t last = lines * (share + 1) / shares;
    checksum ^= fold_lines(static_cast<const char*>(data) + (first * kLineBytes), last - first, streams);
  }
  return checksum;
}
