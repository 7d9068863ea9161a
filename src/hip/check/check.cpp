// Makes the first-use check's inputs, and judges its results by the CPU's codecs.
#include "hip/check/check.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <iomanip>
#include <memory>
#include <random>
#include <span>

#include "core/error.hpp"
#include "core/format/codec.hpp"
#include "hip/check/trials.hpp"
#include "hip/runtime/launch.hpp"
#include "hip/workspace/workspace.hpp"

namespace lkv::hip {
namespace {

struct OperandType {
  const char* name;
  uint16_t (*encode)(float);
  float (*decode)(uint16_t);
  float key_unit;
};

// The fp16 keys are subnormal, as a cache's small values are.
constexpr OperandType kBf16{"bf16", to_bf16, from_bf16, 0x1p-40F};
constexpr OperandType kFp16{"fp16", to_fp16, from_fp16, 0x1p-24F};

using Random = std::mt19937;

// Small integers, whose sums are exact in any order.
void draw(const OperandType& type, Random& random, ProductInputs& inputs) {
  const auto integer = [&] { return static_cast<float>(random() % 31) - 15; };
  for (auto& row : inputs.keys) std::ranges::generate(row, [&] { return type.encode(integer() * type.key_unit); });
  for (auto& row : inputs.query) std::ranges::generate(row, [&] { return type.encode(integer()); });
  for (auto& row : inputs.weights) std::ranges::generate(row, integer);
}

// Over all threads, every fp8 code comes at every place of a word, and every e2m1 code under every scale.
ThreadInputs draw(uint32_t thread, Random& random) {
  constexpr uint32_t kNoFp16Infinities = 0xFBFFFBFF;
  const auto fraction = [&] { return static_cast<float>(random() % (1 << 23)) * 0x1p-23F; };
  const auto byte = [&](uint32_t place) { return (thread + 67 * place) % 256 << 8 * place; };
  const int exponent = static_cast<int>(thread % 44) - 26;  // from below fp16's subnormals to past its largest value
  const float tie = 1 + std::ldexp(static_cast<float>(2 * (thread % 4) + 1), thread % 8 < 4 ? -8 : -11);
  return {.fp8_codes = byte(0) | byte(1) | byte(2) | byte(3),
          .fp8_scale = thread == 254 ? 253 : thread,  // see e4m3_factor
          .e2m1_codes = {std::rotl(0x76543210U, 4 * static_cast<int>(thread)) ^ 0x80808080U,
                         std::rotl(0x76543210U, 4 * static_cast<int>(thread)) ^ 0x08080808U},
          .fp16_pair = static_cast<uint32_t>(random()) & kNoFp16Infinities,
          .to_round = {std::ldexp(-1 - fraction(), exponent), std::ldexp(tie, exponent)},
          .exponent = thread == 0 ? -INFINITY : 4 - 124 * fraction(),
          .positive = std::ldexp(1 + fraction(), static_cast<int>(thread % 64) - 32),
          .power_of_two = power_of_two(min(static_cast<int>(thread) - 126, 120))};
}

class Judge {
 public:
  explicit Judge(const DeviceInfo& device) : device_(device) {}

  void products(const OperandType& type, const ProductInputs& inputs, const ProductResults& results) const {
    const std::string keys = text("the ", type.name, " matrix product (v_mfma)");
    const std::string values = text("the ", type.name, " product with transposed values (v_mfma, ",
                                    device_.target == Target::kGfx950 ? "ds_read_b64_tr_b16)" : "v_perm_b32)");
    for (int row = 0; row < kTrialRows; ++row) {
      float outputs[kTrialColumns] = {};
      for (int token = 0; token < kTrialTokens; ++token) {
        float score = 0;
        for (int column = 0; column < kTrialColumns; ++column) {
          const float key = type.decode(inputs.keys[token][column]);
          score += key * type.decode(inputs.query[row][column]);
          outputs[column] += key * inputs.weights[row][token];
        }
        expect(keys.c_str(), results.scores[row][token], score);
      }
      for (int i = 0; i < kTrialColumns; ++i) expect(values.c_str(), results.outputs[row][i], outputs[i]);
    }
  }

  void widening(uint32_t thread, const ThreadInputs& inputs, const ThreadResults& results) const {
    const bool is_gfx950 = device_.target == Target::kGfx950;
    const char* fp8 =
        is_gfx950 ? "widening fp8 (v_cvt_scalef32_pk_bf16_fp8)" : "widening fp8 (v_cvt_pk_f32_fp8, v_perm_b32)";
    const char* fp4 = is_gfx950 ? "widening MXFP4 (v_cvt_scalef32_pk_bf16_fp4)" : "widening MXFP4 (v_perm_b32)";
    const char* nvfp4 = is_gfx950 ? "widening NVFP4 (v_cvt_scalef32_pk_f32_fp4)" : "widening NVFP4 (v_perm_b32)";
    widened(fp8, results.e4m3, 4, [&](int i) { return from_e4m3(inputs.fp8_codes >> 8 * i); });
    widened(fp8, results.fnuz, 4, [&](int i) { return from_fnuz(inputs.fp8_codes >> 8 * i); });
    widened(fp8, results.scaled_e4m3, 4,
            [&](int i) { return from_fp8(inputs.fp8_codes >> 8 * i, from_e8m0(inputs.fp8_scale)); });
    for (int word = 0; word < 2; ++word) {
      widened(fp4, results.e2m1[word], 8, [&](int i) { return from_mxfp4(inputs.e2m1_codes[word] >> 4 * i, thread); });
      widened(nvfp4, results.nvfp4[word], 8,
              [&](int i) { return from_e2m1(inputs.e2m1_codes[word] >> 4 * i) * from_e4m3(thread); });
    }
    for (int half = 0; half < 2; ++half) {
      const float value = from_fp16(inputs.fp16_pair >> 16 * half);
      expect("widening fp16 (v_cvt_f32_f16)", results.from_fp16[half], value);
      expect("splitting fp16 into bf16 terms (v_pk_add_f16, v_perm_b32)",
             from_bf16(results.fp16_terms[0] >> 16 * half) + from_bf16(results.fp16_terms[1] >> 16 * half), value);
    }
  }

  void rounding(const ThreadInputs& inputs, const ThreadResults& results) const {
    for (int half = 0; half < 2; ++half) {
      const float value = inputs.to_round[half];
      const float bf16 = from_bf16(to_bf16(value));
      const float fp16 = from_fp16(to_fp16(value));
      // A weight's tie may go either way.
      expect("rounding weights to bf16 (v_cvt_pk_bf16_f32 or v_perm_b32)", from_bf16(results.bf16_weights >> 16 * half),
             value, std::abs(bf16 - value));
      expect("rounding weights to fp16 (v_cvt_f16_f32)", from_fp16(results.fp16_weights >> 16 * half), fp16);
      expect("rounding to bf16", from_bf16(results.bf16_outputs >> 16 * half), bf16);
      expect("rounding to fp16 (v_cvt_f16_f32)", from_fp16(results.fp16_outputs >> 16 * half), fp16);
      expect("rounding to fp8", from_e4m3(results.e4m3_codes >> 8 * half), from_e4m3(to_e4m3(value)));
    }
  }

  void arithmetic(const ThreadInputs& inputs, const ThreadResults& results) const {
    constexpr float kTolerance = 1e-5F;
    const float power = std::exp2(inputs.exponent);
    expect("2^x (v_exp_f32)", results.ex2, power, kTolerance * power);
    expect("log2 (v_log_f32)", results.lg2, std::log2(inputs.positive), 32 * kTolerance);
    expect("a reciprocal (v_rcp_f32)", results.rcp, 1 / inputs.positive, kTolerance / inputs.positive);
    expect("the reciprocal of a power of two (v_rcp_f32)", results.exact_rcp, 1 / inputs.power_of_two);
    expect("a division (v_div_fixup_f32)", results.quotient, inputs.to_round[0] / inputs.positive);
  }

  void lanes(int lane, std::span<const ThreadInputs> wave, const ThreadResults& results) const {
    expect("a lane exchange (ds_bpermute_b32)", results.shuffled, wave[shuffle_source(lane)].fp16_pair);
    expect("a wave's maximum (ds_bpermute_b32)", results.wave_max,
           std::ranges::max(wave, {}, &ThreadInputs::fp16_pair).fp16_pair);
    expect("the number of blocks (a hidden argument)", results.launch_shape[0], 1);
    expect("the number of waves (a hidden argument)", results.launch_shape[1], kTrialWaves);
  }

 private:
  void expect(const char* operation, double got, double want, double tolerance = 0) const {
    if (got == want || std::abs(got - want) <= tolerance) return;
    fail(LKV_ERROR_DEVICE, device_.name, " (", target_name(device_.target), ") fails latentkv's check of ", operation,
         ": it gives ", std::setprecision(10), got, " where the CPU gives ", want,
         ". The kernels would give wrong numbers on it, so none is run. Please report this, as docs/amd.md says");
  }

  // One NaN makes a whole row NaN, so the values beside it don't matter.
  template <class Expected>
  void widened(const char* operation, const Widened& got, int count, Expected expected) const {
    // Values this small are far below the promised range, and may be flushed to zero.
    constexpr float kTiny = 0x1p-124F;
    bool got_nan = got.marked != 0;
    bool want_nan = false;
    for (int i = 0; i < count; ++i) {
      got_nan |= std::isnan(from_bf16(got.values[i]));
      want_nan |= std::isnan(expected(i));
    }
    if (got_nan != want_nan) expect(operation, got_nan ? NAN : 0, want_nan ? NAN : 0);
    for (int i = 0; i < count && !want_nan; ++i) {
      const float want = expected(i);
      const float value = from_bf16(got.values[i]) * got.unit;
      // Those past float32's range may be infinite, or saturate.
      if (std::isinf(want) && value / std::copysign(0x1p127F, want) >= 1) continue;
      expect(operation, value, want, std::abs(want) < kTiny ? kTiny : 0);
    }
  }

  const DeviceInfo& device_;
};

}  // namespace

void check_instructions(const DeviceInfo& device, Stream stream) {
  const auto trials = std::make_unique<Trials>();
  auto& [inputs, results] = *trials;
  Random random;  // NOLINT(bugprone-random-generator-seed): every device gets the same inputs
  draw(kBf16, random, inputs.bf16);
  draw(kFp16, random, inputs.fp16);
  for (uint32_t thread = 0; thread < kTrialThreads; ++thread) inputs.threads[thread] = draw(thread, random);

  // Freeing memory of the check's own would wait for the caller's streams too.
  with_own_workspace(sizeof(Trials), device, stream, [&](void* memory) {
    auto* on_device = static_cast<Trials*>(memory);
    copy_to_device(on_device, trials.get(), sizeof(Trials), stream);
    launch({"check/check", "lkv_check"}, {1, kTrialThreads}, device, stream, CheckArguments{on_device});
    copy_to_host(&trials->results, &on_device->results, sizeof(TrialResults), stream);
  });

  const Judge judge(device);
  for (int thread = 0; thread < kTrialThreads; ++thread) {
    const int lane = thread % kTrialLanes;
    judge.lanes(lane, std::span(inputs.threads).subspan(thread - lane, kTrialLanes), results.threads[thread]);
    judge.widening(thread, inputs.threads[thread], results.threads[thread]);
    judge.rounding(inputs.threads[thread], results.threads[thread]);
    judge.arithmetic(inputs.threads[thread], results.threads[thread]);
  }
  judge.products(kBf16, inputs.bf16, results.bf16);
  judge.products(kFp16, inputs.fp16, results.fp16);
}

}  // namespace lkv::hip
