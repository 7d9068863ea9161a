// Runs an indexer's call on a team of threads: scores, and for `select` the best of them.
#include <omp.h>

#include <algorithm>
#include <vector>

#include "cpu/arena.hpp"
#include "cpu/operations.hpp"
#include "cpu/threads.hpp"

namespace lkv::cpu {
namespace {

constexpr int32_t kTileHeads = 1024;  // a query tile's queries stay in a core's second-level cache
constexpr int32_t kKeyStep = 384;     // whole tiles of every kernel, and enough to pay for packing the queries
constexpr int kTasksAThread = 8;

// `select` scores this many keys at a time, or one query tile's if those are more.
constexpr int64_t kBatchScores = int64_t{1} << 22;

std::vector<QueryTile> list_query_tiles(const IndexJob& job) {
  const Problem& problem = job.problem;
  const int32_t most_tokens = min(kTileHeads / problem.heads, int32_t{QueryTile::kMaxTokens});
  std::vector<QueryTile> tiles;
  for (int32_t request = 0; request < problem.batch; ++request) {
    const QuerySpan queries = problem.queries_of(request);
    const TokenSpan keys = problem.tokens_of(request);
    for (int32_t first = 0; first < queries.count; first += most_tokens) {
      QueryTile& tile = tiles.emplace_back();
      tile.request = request;
      tile.first_token = queries.first_token + first;
      tile.tokens = min(most_tokens, queries.count - first);
      tile.first_entry = keys.first_entry;
      for (int32_t i = 0; i < tile.tokens; ++i) {
        tile.seen[i] = problem.seen_by(request, queries, first + i, keys.length);
        tile.reach = max(tile.reach, tile.seen[i]);
      }
    }
  }
  return tiles;
}

int64_t scores_of(const QueryTile& tile) { return int64_t{tile.tokens} * tile.reach; }

// A key's score doesn't depend on where the cuts fall.
std::vector<KeyTask> divide_keys(std::span<const QueryTile> tiles, int threads) {
  int64_t keys = 0;
  for (const QueryTile& tile : tiles) keys += tile.reach;
  const int64_t step = max<int64_t>(keys / (int64_t{threads} * kTasksAThread * kKeyStep), 1) * kKeyStep;
  std::vector<KeyTask> tasks;
  for (const QueryTile& tile : tiles) {
    for (int64_t begin = 0; begin < tile.reach; begin += step) {
      tasks.push_back(
          {&tile, static_cast<int32_t>(begin), static_cast<int32_t>(min<int64_t>(begin + step, tile.reach))});
    }
  }
  return tasks;
}

// Pads a token's list after its first `count` entries.
void close_list(const IndexJob& job, int32_t request, int32_t token, int32_t count) {
  if (job.topk > 0)
    std::fill_n(reinterpret_cast<int32_t*>(job.chosen.row(request, token, 0)) + count, job.topk - count, -1);
  if (job.counts.base != nullptr) *reinterpret_cast<int32_t*>(job.counts.row(request, token, 0)) = count;
}

void choose(const IndexJob& job, const QueryTile& tile, int token) {
  int32_t count = 0;
  if (job.topk > 0 && tile.seen[token] > 0) {
    auto* chosen = reinterpret_cast<int32_t*>(job.chosen.row(tile.request, tile.first_token + token, 0));
    count = top_k({tile.scores_of(token), static_cast<size_t>(tile.seen[token])}, job.topk, chosen);
    const int32_t page_size = job.problem.cache.page_size;
    for (int32_t i = 0; i < count && !job.positions; ++i) {
      const int64_t page = job.problem.map.page(tile.first_entry + chosen[i] / page_size);
      chosen[i] = static_cast<int32_t>(page * page_size + chosen[i] % page_size);
    }
  }
  close_list(job, tile.request, tile.first_token + token, count);
}

// Query tokens that qo_indptr gives to no request choose nothing.
void close_padding(const IndexJob& job) {
  const Problem& problem = job.problem;
  if (!problem.qo_indptr) return;
  for (int32_t token = 0; token < problem.q_tokens; ++token) {
    if (token < problem.qo_indptr[0] || token >= problem.qo_indptr[problem.batch]) close_list(job, 0, token, 0);
  }
}

// The tiles' scores go to the caller's array, or under `select` to scratch memory.
void run_batch(const IndexJob& job, const IndexKernel& kernel, std::span<QueryTile> tiles) {
  const std::vector<KeyTask> tasks = divide_keys(tiles, threads());
  const int team = tasks.size() > 1 ? threads() : 1;
  const auto scratch_bytes =
      static_cast<int64_t>(kernel.scratch_bytes(job, std::ranges::max(tiles, {}, &QueryTile::tokens).tokens));
  uint8_t* scratch = nullptr;
  lay_out_in_own_memory([&](Arena& arena) {
    scratch = arena.take<uint8_t>(team * scratch_bytes);
    for (QueryTile& tile : tiles) {
      if (tile.reach == 0) continue;
      tile.stride = job.selects ? tile.reach * int64_t{sizeof(float)} : job.scores.token_stride;
      tile.scores = job.selects ? arena.take<uint8_t>(tile.tokens * tile.stride)
                                : job.scores.row(tile.request, tile.first_token, 0);
    }
  });
  const size_t lists = job.selects ? tiles.size() * QueryTile::kMaxTokens : 0;
  const auto region = [&] {
#pragma omp parallel num_threads(team) if (team > 1)
    {
      uint8_t* own_scratch = scratch + omp_get_thread_num() * scratch_bytes;
#pragma omp for schedule(dynamic)
      for (const KeyTask& task : tasks) kernel.score(job, task, own_scratch);
#pragma omp for schedule(dynamic) nowait
      for (size_t i = 0; i < lists; ++i) {
        const QueryTile& tile = tiles[i / QueryTile::kMaxTokens];
        const auto token = static_cast<int>(i % QueryTile::kMaxTokens);
        if (token < tile.tokens) choose(job, tile, token);
      }
    }
  };
  if (team == 1) return region();
  lead_team(region);
}

}  // namespace

void index(const IndexJob& job, const IndexKernel& kernel) {
  std::vector<QueryTile> tiles = list_query_tiles(job);
  if (job.selects) close_padding(job);
  for (auto first = tiles.begin(); first != tiles.end();) {
    auto end = first + 1;
    for (int64_t scores = scores_of(*first); end != tiles.end(); ++end) {
      scores += scores_of(*end);
      if (job.selects && scores > kBatchScores) break;
    }
    run_batch(job, kernel, {first, end});
    first = end;
  }
}

}  // namespace lkv::cpu
