// Loops over OpenMP's threads.
#pragma once

#include <cstdint>
#include <functional>

#include "core/backend.hpp"
#include "core/portable.hpp"

namespace lkv::cpu {

// Runs `region`, which opens a parallel region, on a thread that can lead OpenMP's team. It must not throw.
void lead_team(const std::function<void()>& region);

// Calls body(begin, end) on ranges that cover `rows` rows of `width` values. The body must not throw.
template <class Body>
void for_row_ranges(int64_t rows, int64_t width, const Body& body) {
  constexpr int64_t kValuesAThread = 1 << 15;  // fewer take less time than waking one
  const int64_t least_rows = ceil_div(kValuesAThread, max<int64_t>(width, 1));
  const int64_t ranges = clamp<int64_t>(rows / least_rows, 1, threads());
  if (ranges == 1) return body(0, rows);
  const int64_t step = ceil_div(rows, ranges);
  // Always the whole team: libgomp ends and restarts threads whenever a team's size changes.
  lead_team([&, team = threads()] {
#pragma omp parallel for num_threads(team) schedule(static)
    for (int64_t i = 0; i < ranges; ++i) body(min(i * step, rows), min((i + 1) * step, rows));
  });
}

}  // namespace lkv::cpu
