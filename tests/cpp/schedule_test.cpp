// The GPU's work division, run on the host.
#include "core/schedule/schedule.hpp"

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

#include "core/schedule/combine_tasks.hpp"
#include "core/schedule/plain_schedule.hpp"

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
    result.q_tokens = qo_indptr.empty() ? result.batch : qo_indptr.back();
    result.q_len = ceil_div(result.q_tokens, result.batch);
    result.batch_invariant = invariant;
    return result;
  }
};

Batch draw(std::mt19937& random) {
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  Batch batch{{}, {0}, 1 + below(130), below(3) == 0};
  for (int count = 1 + below(70); count > 0; --count) {
    batch.lengths.push_back(below(4) == 0 ? 0 : below(1 << below(16)));
    batch.qo_indptr.push_back(batch.qo_indptr.back() + below(below(8) == 0 ? (below(16) == 0 ? 300 : 20) : 3));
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
  WorkItem item;
  Split split;
  int64_t slot;
};

struct Tour {
  std::vector<Visit> visits;
  std::map<int, CombineTasks> combines;  // by block

  void update_row_max(const Problem& problem, const Schedule& schedule, int block, TileScheduler scheduler) {
    for (; scheduler.item.rows > 0; scheduler.advance(problem, schedule)) {
      visits.push_back({block, scheduler.item, scheduler.split(problem, schedule), scheduler.slot(problem, schedule)});
      combines[block].note(problem, schedule, scheduler);
      if (scheduler.item.last) break;
    }
  }
};

Tour schedule_any_call(const Problem& problem, const Schedule& schedule) {
  std::vector<int64_t> origins{0};
  for (int job = 0; job < schedule.jobs; ++job) {
    origins.push_back(origins.back() + schedule.cost(problem, job, schedule.job(problem, job)));
  }
  Tour tour;
  for (int block = 0; block < schedule.blocks(); ++block) {
    TileScheduler scheduler =
        TileScheduler::of_block(schedule, block, origins.back(), schedule.range_cost(origins.back()));
    if (scheduler.begin() >= origins.back()) continue;
    int job = 0;
    while (origins[job + 1] <= scheduler.begin()) ++job;
    scheduler.start(problem, schedule, job, schedule.job(problem, job), origins[job]);
    tour.update_row_max(problem, schedule, block, scheduler);
  }
  return tour;
}

// A loop takes the place of the GPU's thread for each job.
Tour schedule_plain_call(const Problem& problem, const Schedule& schedule) {
  std::vector<int32_t> tiles(schedule.jobs);
  for (int job = 0; job < schedule.jobs; ++job) tiles[job] = schedule.job(problem, job).tiles();
  const auto sum = [&](auto of) { return std::transform_reduce(tiles.begin(), tiles.end(), 0, std::plus{}, of); };
  const int32_t all_tiles = sum(std::identity{});
  const int32_t total_cost = sum([&](int32_t of_job) { return of_job > 0 ? schedule.gap + of_job : 0; });
  const EvenDivision even(problem, schedule, schedule.cta_groups / 32);
  Tour tour;
  for (int index = 0, origin = schedule.gap; index < schedule.jobs; ++index) {
    const Job job = schedule.job(problem, index);
    Placing placing;
    const bool is_even = even.place(schedule.jobs, all_tiles, std::ranges::max(tiles), index, placing);
    if (!is_even) {
      placing = {total_cost, schedule.short_range_cost(total_cost), 0, schedule.pass_cost(job.tiles())};
      pad_to_ranges(schedule, placing, sum);
      placing.origin = std::exchange(origin, origin + placing.cost);
    }
    for (int block = 0; block < schedule.blocks(); ++block) {
      TileScheduler scheduler = TileScheduler::of_block(schedule, block, placing.total_cost, placing.range_cost);
      if ((is_even && even.first_job(scheduler.cta_group) != index) ||
          !placing.holds(schedule, job, scheduler.cta_group))
        continue;
      const int first_row = scheduler.member * schedule.block_rows;
      scheduler.item = {job, 0, index, first_row, min(problem.heads - first_row, schedule.block_rows)};
      placing.cut(scheduler.cta_group, scheduler.item);
      tour.update_row_max(problem, schedule, block, scheduler);
    }
  }
  return tour;
}

Tour schedule_all_blocks(const Problem& problem, const Schedule& schedule) {
  return is_plain(problem, schedule) && !problem.batch_invariant && !problem.qo_indptr
             ? schedule_plain_call(problem, schedule)
             : schedule_any_call(problem, schedule);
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
    const int64_t least_slots = int64_t{kMaxInvariantSplits} * kMaxGroupSize;
    const int64_t most_slots = batch.invariant ? least_slots << random() % 8 : INT64_MAX;
    std::vector<Launch> launches;
    for_each_launch(problem, whole, most_slots, [&](const Schedule& schedule) {
      EXPECT_LE(partial_slots(problem, schedule), most_slots);
      launches.push_back({schedule, schedule_all_blocks(problem, schedule)});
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

TEST(Schedule, GivesEveryRowEachTileThatItSeesOnce) {
  for_random_batches([](const Problem& problem, const std::vector<Launch>& launches) {
    const Schedule& schedule = launches.front().schedule;
    std::vector<Visit> visits;
    for (const Launch& launch : launches) std::ranges::copy(launch.tour.visits, std::back_inserter(visits));
    std::map<std::pair<int, int>, int> next_tile;  // by job and first row
    for (const Visit& visit : visits) {
      const WorkItem& item = visit.item;
      int& next = next_tile[{item.job_index, item.first_row}];
      ASSERT_EQ(item.first_tile, next);
      ASSERT_GT(item.end_tile, next);
      ASSERT_EQ(item.rows, min(item.job.queries.count * problem.heads - item.first_row, schedule.block_rows));
      next = item.end_tile;
    }
    for (int index = 0; index < schedule.jobs; ++index) {
      const Job job = schedule.job(problem, index);
      for (int row = 0; row < job.queries.count * problem.heads; row += schedule.block_rows) {
        const int last_token = min((row + schedule.block_rows - 1) / problem.heads, job.queries.count - 1);
        const int seen = problem.seen_by(index, job.queries, last_token, job.length);
        ASSERT_GE((next_tile[{index, row}]), max(ceil_div(seen, kTileTokens), min(job.length, 1)));
        ASSERT_LE((next_tile[{index, row}]), job.tiles());
      }
    }
  });
}

TEST(Schedule, LeavesEachPartialResultWhereItsMergeLooks) {
  for_random_launches([](const Problem& problem, const Schedule& schedule, const Tour& tour) {
    std::set<int64_t> slots;
    std::map<std::pair<int, int>, int> items;
    for (const Visit& visit : tour.visits) {
      ASSERT_EQ(visit.split.index, (items[{visit.item.job_index, visit.item.first_row}]++));
      ASSERT_EQ(visit.split.count == 1, visit.item.whole());
      if (visit.item.whole()) continue;
      ASSERT_EQ(visit.slot, visit.split.slot(visit.split.index));
      ASSERT_GE(visit.slot, 0);
      ASSERT_LT(visit.slot, partial_slots(problem, schedule));
      ASSERT_TRUE(slots.insert(visit.slot).second);
    }
    for (const Visit& visit : tour.visits) {
      ASSERT_EQ(visit.split.count, (items[{visit.item.job_index, visit.item.first_row}]));
    }
  });
}

TEST(Schedule, MergesEverySliceOnceAndGivesEachSplitBarrierItsOwnCounter) {
  for_random_launches([](const Problem& problem, const Schedule& schedule, const Tour& tour) {
    using Pass = std::pair<int, int>;  // its job and first row
    std::multiset<std::pair<Pass, int64_t>> written;
    for (const Visit& visit : tour.visits) {
      if (!visit.item.whole()) written.insert({{visit.item.job_index, visit.item.first_row}, visit.slot});
    }
    decltype(written) merged;
    std::map<int, Pass> barriers;  // by counter
    for (const auto& [block, combines] : tour.combines) {
      for (int i = 0; i < combines.count; ++i) {
        for (CombineTask task = combines.of[i];; task.move_inward(problem, schedule)) {
          const Pass pass{task.item.job_index, task.item.first_row};
          for (int slice = 0; slice < task.slices; ++slice)
            merged.insert({pass, task.split.slot(task.split.index + slice)});
          if (!task.alone()) {
            ASSERT_EQ(barriers.emplace(task.split.opener, pass).first->second, pass);
          }
          if (task.inner_passes == 0) break;
        }
      }
    }
    ASSERT_EQ(merged, written);
  });
}

TEST(Schedule, SkipsTheTilesThatACausalMaskHides) {
  const Batch batch{{2048}, {0, 2048}};
  Problem problem = batch.problem();
  const auto tiles = [&] {
    int sum = 0;
    for (const Visit& visit : schedule_all_blocks(problem, Schedule(problem, 64, 132)).visits) {
      sum += visit.item.end_tile - visit.item.first_tile;
    }
    return sum;
  };
  EXPECT_EQ(tiles(), 16 * (32 * 33 / 2));
  problem.causal = false;
  EXPECT_EQ(tiles(), 16 * 32 * 32);
}

TEST(Schedule, GivesEachJobToOneOfARaggedCallsLaunches) {
  const Batch batch{{700, 300, 0, 900, 500}, {0, 1, 41, 42, 42, 44}};
  const Problem problem = batch.problem();
  const auto jobs_of = [&](int32_t least_rows, int32_t most_rows) {
    Schedule schedule(problem, 16, 7);
    schedule.least_rows = least_rows;
    schedule.most_rows = most_rows;
    std::set<int> jobs;
    for (const Visit& visit : schedule_any_call(problem, schedule).visits) jobs.insert(visit.item.job_index);
    return jobs;
  };
  EXPECT_EQ(jobs_of(0, 16), (std::set{0}));
  EXPECT_EQ(jobs_of(17, INT32_MAX), (std::set{1, 4}));
}

TEST(Schedule, GivesEqualRequestsNoNeedlessPiece) {
  for (const auto& [requests, length, items] : {std::tuple{64, 8192, 128U}, {64, 3000, 128U}, {256, 8192, 256U}}) {
    const Batch batch{std::vector<int32_t>(requests, length), {}};
    const Problem problem = batch.problem();
    EXPECT_EQ(schedule_all_blocks(problem, Schedule(problem, 16, 132)).visits.size(), items)
        << requests << " x " << length;
  }
}

TEST(Schedule, SpreadsOneLongRequestOverAllBlocks) {
  const Batch batch{{131072}, {0, 1}};
  const Problem problem = batch.problem();
  const std::vector<Visit> visits = schedule_all_blocks(problem, Schedule(problem, 16, 128)).visits;
  ASSERT_EQ(visits.size(), 128U);
  for (const Visit& visit : visits) EXPECT_EQ(visit.item.end_tile - visit.item.first_tile, 16);
}

TEST(Schedule, GivesABlockWithManyPiecesFewerTiles) {
  Batch batch{{400'000}, {}};
  batch.lengths.resize(100, 128);
  for (const bool plain : {true, false}) {
    const Problem problem = batch.problem();
    const Schedule schedule(problem, 16, 132);
    std::map<int, int> costs;  // by block
    for (const Visit& visit : (plain ? schedule_plain_call : schedule_any_call)(problem, schedule).visits) {
      costs[visit.block] += kWorkItemCost + visit.item.end_tile - visit.item.first_tile;
    }
    const int range_cost = ceil_div(400'000 / 64 + 99 * 2 + 100 * kWorkItemCost, 132);
    for (const auto& [block, cost] : costs) EXPECT_LE(cost, kWorkItemCost + range_cost) << block;
  }
}

// One that gave up waiting would leave the whole merge to a single block.
TEST(Schedule, TellsABlockWithAShortRangeHowEarlyItIs) {
  const Batch batch{{4096 * 64}, {}};
  const Problem problem = batch.problem();
  const Tour tour = schedule_all_blocks(problem, Schedule(problem, 16, 100));
  const auto tiles = [](const Visit& visit) { return visit.item.end_tile - visit.item.first_tile; };
  ASSERT_LT(tiles(tour.visits.back()), tiles(tour.visits.front()));
  for (const Visit& visit : tour.visits) {
    const int expected = tiles(tour.visits.front()) - tiles(visit) + tiles(tour.visits.front()) / 16;
    EXPECT_EQ(tour.combines.at(visit.block).lead, expected) << visit.block;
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
