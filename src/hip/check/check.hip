// The first-use check's kernel. It calls the decode kernel's own functions, on inputs whose results the host knows.
#include "hip/check/trials.hpp"
#include "hip/decode/score.cuh"

namespace lkv::hip {
namespace {

static_assert(kTrialRows == kWaveRows && kTrialColumns == kPanelColumns && kTrialTokens % kStepTokens == 0);

struct TrialStorage {
  TokenRow rows[kTrialTokens];
  OutputPanel output;
};

template <Codec Operand>
__device__ void multiply_step(const ProductInputs& inputs, const TokenRow* rows, int first, ProductResults& results,
                              PanelSums& sums) {
  const int row = mfma_index();
  Packet query[KeyPanel::kLatent];
#pragma unroll
  for (int i = 0; i < KeyPanel::kLatent; ++i) {
    query[i] = reinterpret_cast<const Packet*>(inputs.query[row])[i * kFragmentPackets + mfma_group()];
  }
  KeyPanel keys;
  Floats4 scores[kStepTiles] = {};
  keys.load(rows + first, 0);
  keys.multiply<Operand>(query, 0, scores);

  StepFloats weights;
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) {
    results.scores[row][first + step_token(i)] = scores[i / 4][i % 4];
    weights[i] = inputs.weights[row][first + step_token(i)];
  }
  ValuePanel values;
  values.load(rows + first, 0);
  add_product<Operand>(values, rounded_operand<Operand>(weights), sums);
}

template <Codec Operand>
__device__ void try_products(const ProductInputs& inputs, ProductResults& results, TrialStorage& shared) {
  const int row = thread_index() / kPanelPackets;
  const int place = thread_index() % kPanelPackets;
  for (int token = row; token < kTrialTokens; token += kTrialRows) {
    shared.rows[token].latent[place] = reinterpret_cast<const Packet*>(inputs.keys[token])[place];
  }
  sync_block();
  if (Wave::index() == 0) {
    PanelSums sums = {};
    for (int first = 0; first < kTrialTokens; first += kStepTokens) {
      multiply_step<Operand>(inputs, shared.rows, first, results, sums);
    }
    ValuePanel::store(sums, 1, shared.output);
  }
  sync_block();
#pragma unroll
  for (int i = 0; i < kPacketColumns; ++i) {
    results.outputs[row][place * kPacketColumns + i] = shared.output.at(row, place, i / 4)[i % 4];
  }
}

__device__ Widened report(Packet values, float unit, const NanMarks& nans) {
  Packet marks = {};
  nans.apply(marks);
  Widened widened{{}, unit, marks.x};
  __builtin_memcpy(widened.values, &values, sizeof values);
  return widened;
}

template <Codec Stored>
__device__ Widened try_fp8(uint32_t codes) {
  NanMarks nans;
  const Packet values = widen_fp8<Stored>(Words<2>{codes, 0}, nans);
  return report(values, unit_of(Stored), nans);
}

__device__ Widened try_scaled_e4m3(uint32_t codes, uint32_t scale) {
  NanMarks nans;
  const Packet values = widen_fp8<Codec::kE4m3>(Words<2>{codes, 0}, nans, e4m3_factor(scale, nans));
  return report(values, 1, nans);
}

__device__ Widened try_nvfp4(uint32_t codes, uint32_t scale) {
  NanMarks nans;
  const Packet values = ScaledE2m1(widen_e4m3_scale(scale, nans)).widen(codes);
  return report(values, 1, nans);
}

__device__ Widened try_e2m1(uint32_t codes, uint32_t scale) {
  NanMarks nans;
  const Packet values = E2m1Block(scale, nans).widen(codes);
  return report(values, 1, nans);
}

__device__ ThreadResults try_instructions(const ThreadInputs& inputs) {
  const uint32_t thread = thread_index();
  const float2 halves = Wave::floats_from_f16x2(inputs.fp16_pair);
  const auto [first, second] = inputs.to_round;
  return {.e4m3 = try_fp8<Codec::kE4m3>(inputs.fp8_codes),
          .fnuz = try_fp8<Codec::kFnuz>(inputs.fp8_codes),
          .scaled_e4m3 = try_scaled_e4m3(inputs.fp8_codes, inputs.fp8_scale),
          .e2m1 = {try_e2m1(inputs.e2m1_codes[0], thread), try_e2m1(inputs.e2m1_codes[1], thread)},
          .nvfp4 = {try_nvfp4(inputs.e2m1_codes[0], thread), try_nvfp4(inputs.e2m1_codes[1], thread)},
          .from_fp16 = {halves.x, halves.y},
          .fp16_terms = {bf16_term(inputs.fp16_pair, false), bf16_term(inputs.fp16_pair, true)},
          .bf16_weights = rounded_pair<Codec::kBf16>(first, second),
          .fp16_weights = rounded_pair<Codec::kFp16>(first, second),
          .bf16_outputs = Wave::bf16x2_from_floats(first, second),
          .fp16_outputs = Wave::f16x2_from_floats(first, second),
          .e4m3_codes = Wave::e4m3x2_from_floats(first, second),
          .ex2 = Wave::ex2(inputs.exponent),
          .lg2 = Wave::lg2(inputs.positive),
          .rcp = Wave::rcp(inputs.positive),
          .exact_rcp = Wave::rcp(inputs.power_of_two),
          .quotient = first / inputs.positive,
          .shuffled = Wave::shuffle(inputs.fp16_pair, shuffle_source(Wave::lane())),
          .wave_max = Wave::reduce_max(inputs.fp16_pair),
          .launch_shape = {static_cast<uint32_t>(Wave::blocks()), static_cast<uint32_t>(Wave::count())}};
}

}  // namespace

LKV_KERNEL(kTrialThreads) lkv_check(const CheckArguments arguments) {
  __shared__ static TrialStorage shared;
  auto& [inputs, results] = *arguments.trials;
  try_products<Codec::kBf16>(inputs.bf16, results.bf16, shared);
  try_products<Codec::kFp16>(inputs.fp16, results.fp16, shared);
  results.threads[thread_index()] = try_instructions(inputs.threads[thread_index()]);
}

}  // namespace lkv::hip
