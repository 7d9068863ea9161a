// What the check's kernel is given, and what it gives back. It has a thread for each value of a byte.
#pragma once

#include <cstdint>

namespace lkv::hip {

constexpr int kTrialLanes = 64;
constexpr int kTrialWaves = 4;
constexpr int kTrialThreads = kTrialLanes * kTrialWaves;
constexpr int kTrialRows = 16;
constexpr int kTrialTokens = 32;
constexpr int kTrialColumns = 128;

// Both products of one step, on a panel of columns, in one 16-bit type.
struct alignas(16) ProductInputs {
  uint16_t keys[kTrialTokens][kTrialColumns];
  uint16_t query[kTrialRows][kTrialColumns];
  float weights[kTrialRows][kTrialTokens];
};
struct ProductResults {
  float scores[kTrialRows][kTrialTokens];
  float outputs[kTrialRows][kTrialColumns];
};

struct ThreadInputs {
  uint32_t fp8_codes;
  uint32_t fp8_scale;      // e8m0
  uint32_t e2m1_codes[2];  // under the thread's number as their scale, in e8m0 and in e4m3
  uint32_t fp16_pair;
  float to_round[2];
  float exponent;
  float positive;
  float power_of_two;
};

// Four fp8 codes or eight e2m1 codes as bf16, and whether they were marked as holding a NaN.
struct Widened {
  uint16_t values[8];
  float unit;
  uint32_t marked;
};

struct ThreadResults {
  Widened e4m3;
  Widened fnuz;
  Widened scaled_e4m3;
  Widened e2m1[2];
  Widened nvfp4[2];
  float from_fp16[2];
  uint32_t fp16_terms[2];  // two bf16 pairs
  uint32_t bf16_weights;
  uint32_t fp16_weights;
  uint32_t bf16_outputs;
  uint32_t fp16_outputs;
  uint32_t e4m3_codes;
  float ex2;
  float lg2;
  float rcp;
  float exact_rcp;
  float quotient;
  uint32_t shuffled;
  uint32_t wave_max;
  uint32_t launch_shape[2];
};

struct TrialInputs {
  ProductInputs bf16;
  ProductInputs fp16;
  ThreadInputs threads[kTrialThreads];
};
struct TrialResults {
  ProductResults bf16;
  ProductResults fp16;
  ThreadResults threads[kTrialThreads];
};

struct Trials {
  TrialInputs inputs;
  TrialResults results;
};

struct CheckArguments {
  Trials* trials;
};

// The lane whose value a lane asks for.
constexpr int shuffle_source(int lane) { return (37 * lane + 11) % kTrialLanes; }

}  // namespace lkv::hip
