// The GPU's work division, walked on the host.
#include "core/schedule.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "core/duties.hpp"
#include "core/plain_schedule.hpp"

namespace lkv {
namespace {

struct Batch {
  std::vector<int32_t> lengths;
  std::vector<int32_t> qo_indptr;  // empty: a token for each request
  int heads = 16;
  bool invariant = false;

  [[nodiscard]] Problem problem() const {
    Problem result;
    result.cache.page_size = 64;
    result.map.entries = result.map.table_stride = 4096;
    result.map.lengths = {lengths.data(), false, true};
    result.qo_indptr = {qo_indptr.data(), false, !qo_indptr.empty()};
    result.batch = static_cast<int32_t>(lengths.size());
    result.heads = heads;
    result.q_len = 1;
    result.q_tokens = qo_indptr.empty() ? result.batch : qo_indptr.back();
    result.batch_invariant = invariant;
    return result;
  }
};

Batch draw(std::mt19937& random) {
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  Batch batch{{}, {0}, 1 + below(130), below(3) == 0};
  for (int count = 1 + below(70); count > 0; --count) {
    batch.lengths.push_back(below(4) == 0 ? 0 : below(1 << below(16)));
    batch.qo_indptr.push_back(batch.qo_indptr.back() + below(below(8) == 0 ? 20 : 3));
  }
  return batch;
}

// Lengths that are equal, nearly equal or any, with a few empty requests.
Batch draw_plain(std::mt19937& random) {
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  Batch batch{{}, {}, 1 + below(100)};
  const int longest = 1 + below(1 << below(15));
  const int spread = 1 + (below(2) == 0 ? 0 : below(longest));
  const bool gaps = below(4) == 0;
  for (int count = 1 + below(2 << below(8)); count > 0; --count) {
    batch.lengths.push_back(gaps && below(8) == 0 ? 0 : longest - below(spread));
  }
  return batch;
}

struct Visit {
  int block;
  Piece piece;
  Split split;
  int64_t slot;
};

struct Tour {
  std::vector<Visit> visits;
  std::map<int, DutyList> duties;  // by block

  void follow(const Problem& problem, const Schedule& schedule, int block, Walk walk) {
    for (; walk.piece.rows > 0; walk.advance(problem, schedule)) {
      visits.push_back({block, walk.piece, walk.split(problem, schedule), walk.slot(problem, schedule)});
      duties[block].note(problem, schedule, walk);
      if (walk.piece.last) break;
    }
  }
};

Tour walk_any_call(const Problem& problem, const Schedule& schedule) {
  std::vector<int64_t> origins{0};
  for (int job = 0; job < schedule.jobs; ++job) {
    origins.push_back(origins.back() + schedule.cost(problem, job, schedule.job(problem, job)));
  }
  Tour tour;
  for (int block = 0; block < schedule.blocks(); ++block) {
    Walk walk = Walk::of_block(schedule, block, origins.back(), schedule.share(origins.back()));
    if (walk.begin() >= origins.back()) continue;
    int job = 0;
    while (origins[job + 1] <= walk.begin()) ++job;
    walk.start(problem, schedule, job, schedule.job(problem, job), origins[job]);
    tour.follow(problem, schedule, block, walk);
  }
  return tour;
}

// A loop takes the place of the GPU's thread for each job.
Tour walk_plain_call(const Problem& problem, const Schedule& schedule) {
  std::vector<int32_t> tiles(schedule.jobs);
  for (int job = 0; job < schedule.jobs; ++job) tiles[job] = schedule.job(problem, job).tiles();
  const auto sum = [&](auto of) { return std::transform_reduce(tiles.begin(), tiles.end(), 0, std::plus{}, of); };
  const int32_t all_tiles = sum(std::identity{});
  const int32_t line = sum([&](int32_t of_job) { return of_job > 0 ? schedule.gap + of_job : 0; });
  const EvenDivision even(problem, schedule, schedule.teams / 32);
  Tour tour;
  for (int index = 0, origin = schedule.gap; index < schedule.jobs; ++index) {
    const Job job = schedule.job(problem, index);
    Placing placing;
    const bool is_even = even.place(schedule.jobs, all_tiles, std::ranges::max(tiles), index, placing);
    if (!is_even) {
      placing = {line, schedule.short_share(line), 0, schedule.pass_cost(job)};
      pad_to_shares(schedule, placing, sum);
      placing.origin = std::exchange(origin, origin + placing.cost);
    }
    for (int block = 0; block < schedule.blocks(); ++block) {
      Walk walk = Walk::of_block(schedule, block, placing.line, placing.share);
      if ((is_even && even.first_job(walk.team) != index) || !placing.holds(schedule, job, walk.team)) continue;
      const int first_row = walk.member * schedule.block_rows;
      walk.piece = {job, 0, index, first_row, smaller(problem.heads - first_row, schedule.block_rows)};
      placing.cut(walk.team, walk.piece);
      tour.follow(problem, schedule, block, walk);
    }
  }
  return tour;
}

Tour walk_all_blocks(const Problem& problem, const Schedule& schedule) {
  return is_plain(problem, schedule) && !problem.batch_invariant ? walk_plain_call(problem, schedule)
                                                                 : walk_any_call(problem, schedule);
}

struct Launch {
  Schedule schedule;
  Tour tour;
};

template <class Check>
void for_random_batches(Check check) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the cases must repeat
  for (int round = 0; round < 800; ++round) {
    SCOPED_TRACE(round);
    const Batch batch = round % 2 == 0 ? draw(random) : draw_plain(random);
    const Problem problem = batch.problem();
    const Schedule whole(problem, 16 << round % 3, 1 + static_cast<int>(random() % 140));
    const int64_t least_slots = int64_t{kMaxInvariantPieces} * kMaxTeamSize;
    const int64_t most_slots = batch.invariant ? least_slots << random() % 8 : INT64_MAX;
    std::vector<Launch> launches;
    for_each_launch(problem, whole, most_slots, [&](const Schedule& schedule) {
      EXPECT_LE(partial_slots(problem, schedule), most_slots);
      launches.push_back({schedule, walk_all_blocks(problem, schedule)});
    });
    check(problem, launches);
  }
}

template <class Check>
void for_random_launches(Check check) {
  for_random_batches([&](const Problem& problem, const std::vector<Launch>& launches) {
    for (const auto& [schedule, tour] : launches) check(problem, schedule, tour);
  });
}

TEST(Schedule, GivesEveryRowEveryTileOnce) {
  for_random_batches([](const Problem& problem, const std::vector<Launch>& launches) {
    const Schedule& schedule = launches.front().schedule;
    std::vector<Visit> visits;
    for (const Launch& launch : launches) std::ranges::copy(launch.tour.visits, std::back_inserter(visits));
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
  for_random_launches([](const Problem& problem, const Schedule& schedule, const Tour& tour) {
    std::set<int64_t> slots;
    std::map<std::pair<int, int>, int> pieces;
    for (const Visit& visit : tour.visits) {
      ASSERT_EQ(visit.split.index, (pieces[{visit.piece.job_index, visit.piece.first_row}]++));
      ASSERT_EQ(visit.split.count == 1, visit.piece.whole());
      if (visit.piece.whole()) continue;
      ASSERT_EQ(visit.slot, visit.split.slot(visit.split.index));
      ASSERT_GE(visit.slot, 0);
      ASSERT_LT(visit.slot, partial_slots(problem, schedule));
      ASSERT_TRUE(slots.insert(visit.slot).second);
    }
    for (const Visit& visit : tour.visits) {
      ASSERT_EQ(visit.split.count, (pieces[{visit.piece.job_index, visit.piece.first_row}]));
    }
  });
}

TEST(Schedule, MergesEverySliceOnceAndGivesEachMeetingItsOwnCounter) {
  for_random_launches([](const Problem& problem, const Schedule& schedule, const Tour& tour) {
    using Pass = std::pair<int, int>;  // its job and first row
    std::multiset<std::pair<Pass, int64_t>> written;
    for (const Visit& visit : tour.visits) {
      if (!visit.piece.whole()) written.insert({{visit.piece.job_index, visit.piece.first_row}, visit.slot});
    }
    decltype(written) merged;
    std::map<int, Pass> meetings;  // by counter
    for (const auto& [block, duties] : tour.duties) {
      for (int i = 0; i < duties.count; ++i) {
        for (Duty duty = duties.of[i];; duty.move_inward(problem, schedule)) {
          const Pass pass{duty.piece.job_index, duty.piece.first_row};
          for (int slice = 0; slice < duty.slices; ++slice)
            merged.insert({pass, duty.split.slot(duty.split.index + slice)});
          if (!duty.alone()) {
            ASSERT_EQ(meetings.emplace(duty.split.opener, pass).first->second, pass);
          }
          if (duty.inner_passes == 0) break;
        }
      }
    }
    ASSERT_EQ(merged, written);
  });
}

TEST(Schedule, GivesEqualRequestsNoNeedlessPiece) {
  for (const auto& [requests, length, pieces] : {std::tuple{64, 8192, 128U}, {64, 3000, 128U}, {256, 8192, 256U}}) {
    const Batch batch{std::vector<int32_t>(requests, length), {}};
    const Problem problem = batch.problem();
    EXPECT_EQ(walk_all_blocks(problem, Schedule(problem, 16, 132)).visits.size(), pieces)
        << requests << " x " << length;
  }
}

TEST(Schedule, SpreadsOneLongRequestOverAllBlocks) {
  const Batch batch{{131072}, {0, 1}};
  const Problem problem = batch.problem();
  const std::vector<Visit> visits = walk_all_blocks(problem, Schedule(problem, 16, 128)).visits;
  ASSERT_EQ(visits.size(), 128U);
  for (const Visit& visit : visits) EXPECT_EQ(visit.piece.end_tile - visit.piece.first_tile, 16);
}

TEST(Schedule, GivesABlockWithManyPiecesFewerTiles) {
  Batch batch{{400'000}, {}};
  batch.lengths.resize(100, 128);
  for (const bool plain : {true, false}) {
    const Problem problem = batch.problem();
    const Schedule schedule(problem, 16, 132);
    std::map<int, int> costs;  // by block
    for (const Visit& visit : (plain ? walk_plain_call : walk_any_call)(problem, schedule).visits) {
      costs[visit.block] += kPieceCost + visit.piece.end_tile - visit.piece.first_tile;
    }
    const int share = ceil_div(400'000 / 64 + 99 * 2 + 100 * kPieceCost, 132);
    for (const auto& [block, cost] : costs) EXPECT_LE(cost, kPieceCost + share) << block;
  }
}

// One that gave up waiting would leave the whole merge to a single block.
TEST(Schedule, TellsABlockWithAShortStretchHowEarlyItIs) {
  const Batch batch{{4096 * 64}, {}};
  const Problem problem = batch.problem();
  const Tour tour = walk_all_blocks(problem, Schedule(problem, 16, 100));
  const auto tiles = [](const Visit& visit) { return visit.piece.end_tile - visit.piece.first_tile; };
  ASSERT_LT(tiles(tour.visits.back()), tiles(tour.visits.front()));
  for (const Visit& visit : tour.visits) {
    const int expected = tiles(tour.visits.front()) - tiles(visit) + tiles(tour.visits.front()) / 16;
    EXPECT_EQ(tour.duties.at(visit.block).lead, expected) << visit.block;
  }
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
