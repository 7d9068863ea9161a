// Merging the caller's partial results.
#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/operations.hpp"
#include "cpu/threads.hpp"

namespace lkv::cpu {
namespace {

void merge_row(const MergeJob& job, const RowRoutines& routines, int64_t index) {
  const int64_t head = index % job.heads;
  const int64_t token = index / job.heads % job.tokens;
  const int64_t request = index / job.heads / job.tokens;
  const auto state_of = [&](const Partial& part) {
    float lse = 0;
    std::memcpy(&lse, part.lse.row(request, token, head), sizeof lse);
    return SoftmaxState::from_lse(lse_of_part(lse));
  };

  SoftmaxState whole;
  for (const Partial& part : job.parts) whole.merge(state_of(part));

  constexpr int64_t kSpan = 512;
  std::array<float, kSpan> sums;
  for (int64_t column = 0; column < job.width; column += kSpan) {
    const int64_t count = min(kSpan, job.width - column);
    const int64_t offset = column * bytes_of(job.type);
    std::fill_n(sums.begin(), count, 0.0F);
    for (const Partial& part : job.parts) {
      const SoftmaxState state = state_of(part);
      if (state.empty()) continue;
      const uint8_t* values = part.out.row(request, token, head) + offset;
      routines.add_scaled(job.type, values, count, state.share_of(whole), sums.data());
    }
    routines.store_scaled(sums.data(), count, 1, job.type, job.result.out.row(request, token, head) + offset);
  }

  const float lse = whole.lse();
  if (job.result.lse.base != nullptr) std::memcpy(job.result.lse.row(request, token, head), &lse, sizeof lse);
}

}  // namespace

void merge(const MergeJob& job, const RowRoutines& routines) {
  const int64_t values_a_row = job.width * static_cast<int64_t>(job.parts.size());
  for_row_ranges(job.requests * job.tokens * job.heads, values_a_row, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) merge_row(job, routines, index);
  });
}

}  // namespace lkv::cpu
