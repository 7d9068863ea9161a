// The decode kernel: a block of four waves on each compute unit. docs/amd.md has its design.
#pragma once

#include "hip/decode/epilogue.cuh"
#include "hip/decode/loader.cuh"

namespace lkv::hip {

// What the main loop needs of a stretch, in scalar registers where all lanes agree.
struct StretchTokens {
  Job job;  // its length is cut to the stretch's end
  int first;
  bool wave_has_rows;
  gpu::QueryRow row;  // the lane's. Those past the work item's rows repeat its last
  int seen;           // how many tokens that row sees
  int plain_end;      // a step that ends by here needs no mask, and no sum of a split query's terms

  __device__ StretchTokens(const DecodeArguments& arguments, const Role& role, const WorkItem& item,
                           const Stretch& stretch)
      : first(uniform(stretch.tokens.begin)),
        wave_has_rows(role.member * arguments.wave_rows() < uniform(item.rows)),
        row(arguments.call, item.job,
            item.first_row +
                min(role.member * arguments.wave_rows() + (mfma_index() & (arguments.wave_rows() - 1)), item.rows - 1)),
        seen(row.seen(arguments.call.problem, stretch.job)) {
    const auto entry = bits_as<int2>(stretch.job.first_entry);
    job.first_entry = bits_as<int64_t>(int2{uniform(entry.x), uniform(entry.y)});
    job.length = uniform(stretch.tokens.end);
    const bool is_never_plain = arguments.splits_query || arguments.call.problem.window_start(seen) > first;
    plain_end = uniform(static_cast<int>(~Wave::reduce_max(~(is_never_plain ? 0 : seen))));
  }
};

__device__ __forceinline__ const DecodeArguments& fresh_arguments_of(const BlockSchedule& schedule) {
  return fresh_arguments<DecodeLaunch>().of_cache[schedule.cache()];
}

// `first` counts from the job's first token.
template <class T>
__device__ __forceinline__ void attend_step(const DecodeArguments& arguments, const StretchTokens& tokens,
                                            const Query<T>& query, const Step<T>& step, int first,
                                            Accumulator<T>& accumulator) {
  ValuePanel values;
  StepFloats products = multiply_keys(step, query, values);
  StepFloats biases = step.biases;
  if (first + kStepTokens > tokens.plain_end) [[unlikely]] {
    if (T::kQuantized && arguments.splits_query) products = add_query_terms(products);
    biases += mask_biases(tokens.seen - first, arguments.call.problem.window);
  }
  accumulator.add(step, products * query.factor() + biases, values);
}

template <class T>
__device__ __forceinline__ void attend_stretch(SharedStorage& shared) {
  const DecodeArguments& arguments = fresh_arguments_of(shared.schedule);
  const Call& call = arguments.call;
  const Role role(arguments);
  const StretchTokens tokens(arguments, role, shared.schedule.item(), shared.schedule.stretch());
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
  write_results(fresh_arguments_of(shared.schedule), role, accumulator, shared);
}

template <Format First, Format... Others>
__device__ __forceinline__ void attend_stretch_in(SharedStorage& shared) {
  if constexpr (sizeof...(Others) > 0) {
    const Format format = fresh_arguments_of(shared.schedule).call.problem.cache.format;
    if (format != First) return attend_stretch_in<Others...>(shared);
  }
  attend_stretch<Traits<First>>(shared);
}

// For caches in any of these formats.
template <Format... Ids>
__device__ __forceinline__ void decode() {
  // LDS takes no type with a constructor.
  alignas(SharedStorage) __shared__ static uint8_t bytes[sizeof(SharedStorage)];
  auto& shared = reinterpret_cast<SharedStorage&>(bytes);
  BlockSchedule& schedule = shared.schedule;
  schedule.start(fresh_arguments<DecodeLaunch>());
  while (uniform(schedule.item().rows) > 0) {
    attend_stretch_in<Ids...>(shared);
    schedule.advance(fresh_arguments<DecodeLaunch>());
  }
  schedule.hand_over(fresh_arguments<DecodeLaunch>().of_cache[0].combine_tasks());
}

}  // namespace lkv::hip
