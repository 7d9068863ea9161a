// The GPU's work division, walked on the host.
#include "core/schedule.hpp"

#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>
#include <utility>
#include <vector>

namespace lkv {
namespace {

struct Batch {
  std::vector<int32_t> lengths;
  std::vector<int32_t> qo_indptr;
  int heads = 16;
  bool invariant = false;

  [[nodiscard]] Problem problem() const {
    Problem result;
    result.cache.page_size = 64;
    result.map.entries = result.map.table_stride = 4096;
    result.map.lengths = {lengths.data(), false, true};
    result.qo_indptr = {qo_indptr.data(), false, true};
    result.batch = static_cast<int32_t>(lengths.size());
    result.heads = heads;
    result.q_len = 1;
    result.q_tokens = qo_indptr.back();
    result.batch_invariant = invariant;
    return result;
  }
};

Batch draw(std::mt19937& random) {
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  Batch batch{{}, {0}, 1 + below(130), below(3) == 0};
  for (int count = 1 + below(40); count > 0; --count) {
    batch.lengths.push_back(below(4) == 0 ? 0 : below(1 << below(16)));
    batch.qo_indptr.push_back(batch.qo_indptr.back() + below(below(8) == 0 ? 20 : 3));
  }
  return batch;
}

struct Visit {
  int block;
  Piece piece;
  Split split;
  int64_t slot;
};

std::vector<Visit> walk_all_blocks(const Problem& problem, const Schedule& schedule) {
  std::vector<int64_t> origins{0};
  for (int job = 0; job < schedule.jobs; ++job) {
    origins.push_back(origins.back() + schedule.cost(problem, schedule.job(problem, job)));
  }
  std::vector<Visit> visits;
  for (int block = 0; block < schedule.blocks(); ++block) {
    Walk walk = Walk::of_block(schedule, block, origins.back());
    if (walk.begin() >= origins.back()) continue;
    int job = 0;
    while (origins[job + 1] <= walk.begin()) ++job;
    walk.start(problem, schedule, job, schedule.job(problem, job), origins[job]);
    for (; walk.piece.rows > 0; walk.advance(problem, schedule)) {
      visits.push_back({block, walk.piece, walk.split(problem, schedule), walk.slot(problem, schedule)});
      if (walk.piece.last) break;
    }
  }
  return visits;
}

template <class Check>
void for_random_batches(Check check) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the cases must repeat
  for (int round = 0; round < 300; ++round) {
    SCOPED_TRACE(round);
    const Batch batch = draw(random);
    const Problem problem = batch.problem();
    const Schedule schedule(problem, 16 << round % 3, 1 + static_cast<int>(random() % 140), 1 + round % 4);
    check(problem, schedule, walk_all_blocks(problem, schedule));
  }
}

TEST(Schedule, GivesEveryRowEveryTileOnce) {
  for_random_batches([](const Problem& problem, const Schedule& schedule, const std::vector<Visit>& visits) {
    std::map<std::pair<int, int>, int> next_tile;  // by job and first row
    for (const Visit& visit : visits) {
      const Piece& piece = visit.piece;
      int& next = next_tile[{piece.job_index, piece.first_row}];
      ASSERT_EQ(piece.first_tile, next);
      ASSERT_GT(piece.end_tile, next);
      ASSERT_EQ(piece.rows, smaller(piece.job.queries.count * problem.heads - piece.first_row, schedule.block_rows));
      next = piece.end_tile;
    }
    for (int index = 0; index < schedule.jobs; ++index) {
      const Job job = schedule.job(problem, index);
      for (int row = 0; row < job.queries.count * problem.heads; row += schedule.block_rows) {
        ASSERT_EQ((next_tile[{index, row}]), job.tiles());
      }
    }
  });
}

TEST(Schedule, LeavesEachPartialResultWhereItsMergeLooks) {
  for_random_batches([](const Problem& problem, const Schedule& schedule, const std::vector<Visit>& visits) {
    std::set<int64_t> slots;
    std::map<std::pair<int, int>, int> pieces;
    for (const Visit& visit : visits) {
      ASSERT_EQ(visit.split.index, (pieces[{visit.piece.job_index, visit.piece.first_row}]++));
      ASSERT_EQ(visit.split.count == 1, visit.piece.whole());
      if (visit.piece.whole()) continue;
      ASSERT_EQ(visit.slot, visit.split.slot(visit.split.index));
      ASSERT_LT(visit.slot, partial_slots(problem, schedule));
      ASSERT_TRUE(slots.insert(visit.slot).second);
    }
    for (const Visit& visit : visits) {
      ASSERT_EQ(visit.split.count, (pieces[{visit.piece.job_index, visit.piece.first_row}]));
    }
  });
}

TEST(Schedule, SpreadsOneLongRequestOverAllBlocks) {
  const Batch batch{{131072}, {0, 1}};
  const Problem problem = batch.problem();
  const std::vector<Visit> visits = walk_all_blocks(problem, Schedule(problem, 16, 128));
  ASSERT_EQ(visits.size(), 128U);
  for (const Visit& visit : visits) EXPECT_EQ(visit.piece.end_tile - visit.piece.first_tile, 16);
}

TEST(Divider, DividesExactly) {
  for (const int32_t divisor : {1, 2, 3, 7, 48, 100, 132, 65537, 1 << 30, INT32_MAX}) {
    const Divider divide(divisor);
    const int32_t last_multiple = INT32_MAX / divisor * divisor;
    for (const int32_t value : {0, divisor - 1, divisor, last_multiple - 1, last_multiple, INT32_MAX}) {
      EXPECT_EQ(divide(value), value / divisor) << value << " / " << divisor;
    }
  }
}

}  // namespace
}  // namespace lkv
