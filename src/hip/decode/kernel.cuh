// The decode kernel: a block of four waves on each compute unit. docs/amd.md has its design.
#pragma once

#include "hip/decode/epilogue.cuh"
#include "hip/decode/loader.cuh"

namespace lkv::hip {

// What the main loop needs of a work item, in scalar registers where all lanes agree.
struct ItemTokens {
  Job job;  // its length is cut to the work item's end
  int first;
  bool wave_has_rows;
  gpu::QueryRow row;  // the lane's. Those past the work item's rows repeat its last
  int seen;           // how many tokens that row sees
  int plain_end;      // a step that ends by here needs no causal mask, and no sum of a split query's terms

  __device__ ItemTokens(const DecodeArguments& arguments, const Role& role, const WorkItem& item)
      : first(uniform(item.first_tile) * kTileTokens),
        wave_has_rows(role.member * arguments.wave_rows() < uniform(item.rows)),
        row(arguments.call, item.job,
            item.first_row +
                min(role.member * arguments.wave_rows() + (mfma_index() & (arguments.wave_rows() - 1)), item.rows - 1)),
        seen(row.seen(arguments.call.problem, item.job)) {
    const auto entry = bits_as<int2>(item.job.first_entry);
    job.first_entry = bits_as<int64_t>(int2{uniform(entry.x), uniform(entry.y)});
    job.length = uniform(min(item.job.length, item.end_tile * kTileTokens));
    plain_end = arguments.splits_query ? 0 : uniform(static_cast<int>(~Wave::reduce_max(~seen)));
  }
};

// `first` counts from the job's first token.
template <class T>
__device__ __forceinline__ void attend_step(const DecodeArguments& arguments, const ItemTokens& tokens,
                                            const Query<T>& query, const Step<T>& step, int first,
                                            Accumulator<T>& accumulator) {
  ValuePanel values;
  StepFloats products = multiply_keys(step, query, values);
  StepFloats biases = step.biases;
  if (first + kStepTokens > tokens.plain_end) [[unlikely]] {
    if (T::kQuantized && arguments.splits_query) products = add_query_terms(products);
    biases += causal_biases(tokens.seen - first);
  }
  accumulator.add(step, products * query.factor() + biases, values);
}

template <class T>
__device__ __forceinline__ void attend_item(SharedStorage& shared) {
  const auto& arguments = fresh_arguments<DecodeArguments>();
  const Call& call = arguments.call;
  const Role role(arguments);
  const ItemTokens tokens(arguments, role, shared.schedule.item());
  TokenAddresses& addresses = shared.addresses[role.wave];
  TokenBiases& biases = shared.biases[role.wave];

  TokenFinder<T> finder(call, tokens.job, tokens.first, role);
  const Query<T> query(arguments, tokens.row);
  finder.publish(call, 0, addresses, biases);
  RowLoader<T> loader(call.problem.cache);
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) loader.load(i, LaneAddresses(addresses, 0));

  Accumulator<T> accumulator;
  int round = 0;
  for (int first = tokens.first; first < tokens.job.length; first += kRoundTokens, ++round) {
    if ((round + 1) % kLookupRounds == 0) finder.publish(call, round + 1, addresses, biases);
    role.sync_team();
    const LaneAddresses next(addresses, round + 1);
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      loader.store(i, role, shared);
      loader.load(i, next);
    }
    role.sync_team();

    const int end = tokens.wave_has_rows ? min(role.end_token(), tokens.job.length - first) : 0;
    LKV_KEEP_ROLLED
    for (int token = role.first_token(); token < end; token += kStepTokens) {
      attend_step(arguments, tokens, query, Step<T>(shared, round, token), first + token, accumulator);
    }
  }
  write_results(fresh_arguments<DecodeArguments>(), role, accumulator, shared);
}

template <Format Id>
__device__ __forceinline__ void decode() {
  // LDS takes no type with a constructor.
  alignas(SharedStorage) __shared__ static uint8_t bytes[sizeof(SharedStorage)];
  auto& shared = reinterpret_cast<SharedStorage&>(bytes);
  BlockSchedule& schedule = shared.schedule;
  schedule.start(fresh_arguments<DecodeArguments>().call);
  while (uniform(schedule.item().rows) > 0) {
    attend_item<Traits<Id>>(shared);
    schedule.advance(fresh_arguments<DecodeArguments>().call);
  }
  schedule.hand_over(fresh_arguments<DecodeArguments>().combine_tasks());
}

}  // namespace lkv::hip
