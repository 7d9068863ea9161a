// CPU decode against float64, on every instruction set.
#include <thread>

#include "cpu_case.hpp"

namespace lkv::cpu::test {
namespace {

using CpuDecode = EverySet;
INSTANTIATE_TEST_SUITE_P(Sets, CpuDecode, testing::ValuesIn(instruction_sets()), name_of_set);

Scalar query_type_for(Format format) { return format == Format::kFp16 ? Scalar::kFp16 : Scalar::kBf16; }

TEST_P(CpuDecode, TakesEveryFormatWithEveryQueryType) {
  for (const Format format : kTestedFormats) {
    for (const Scalar q_type : {Scalar::kBf16, Scalar::kFp16, Scalar::kFp32, Scalar::kE4m3, Scalar::kFnuz}) {
      SCOPED_TRACE(testing::Message() << "format " << int(format) << ", query " << int(q_type));
      Case({.format = format, .q_type = q_type, .latent_dim = 160}).check(GetParam());
    }
  }
}

TEST_P(CpuDecode, TakesAnyMultipleOf32) {
  for (const Format format : {Format::kBf16, Format::kFp8, Format::kMxfp4, Format::kFp8DsMla}) {
    for (const auto& [latent, rope] : {std::pair{512, 64}, {512, 0}, {256, 32}, {32, 0}, {96, 96}}) {
      if (format == Format::kFp8DsMla && latent % kDsBlock != 0) continue;  // the checks refuse it
      SCOPED_TRACE(testing::Message() << "format " << int(format) << ", " << latent << " + " << rope);
      Case({.lengths = {37}, .format = format, .latent_dim = latent, .rope_dim = rope}).check(GetParam());
    }
  }
}

TEST_P(CpuDecode, TakesAnyNumberOfHeads) {
  for (const int32_t heads : {1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 20, 65, 129}) {
    for (const Scalar q_type : {Scalar::kBf16, Scalar::kFp32}) {
      SCOPED_TRACE(heads);
      Case({.lengths = {23, 2}, .q_type = q_type, .heads = heads}).check(GetParam());
    }
  }
}

TEST_P(CpuDecode, ReadsNothingPastAnyTail) {
  for (const int32_t page_size : {1, 7, 64}) {
    for (const Format format : {Format::kBf16, Format::kMxfp4}) {
      SCOPED_TRACE(page_size);
      Case({.lengths = {5, 6, 11, 12, 15, 16, 17, 33, 47, 48, 49, 95, 96, 97, 127, 128, 129, 255, 256, 257, 530},
            .format = format,
            .heads = 3,
            .page_size = page_size})
          .check(GetParam());
    }
  }
}

TEST_P(CpuDecode, MasksByEachRule) {
  Case call({.lengths = {130, 2, 0, 98}, .heads = 7, .q_len = 4});
  call.check(GetParam());
  call.problem.causal = false;
  call.check(GetParam());
  const std::vector<int64_t> visible = {130, 0, 5, 129, 1, 2, 0, 0, 0, 0, 0, 0, 97, 3, 50, 96};
  call.problem.visible = {visible.data(), true, true};
  call.problem.visible_stride = 4;
  call.check(GetParam());
}

TEST_P(CpuDecode, WritesQueryTokensOfNoRequestAsEmpty) {
  Case call({.lengths = {40, 9, 70}, .heads = 5, .q_len = 3});
  const std::vector<int32_t> qo_indptr = {1, 5, 5, 7};
  Problem& problem = call.problem;
  problem.qo_indptr = {qo_indptr.data(), false, true};
  for (HeadRows* rows : {&problem.q_latent, &problem.q_rope, &problem.out, &problem.lse}) rows->request_stride = 0;
  call.check(GetParam());
  for (const int token : {0, 7, 8}) {
    EXPECT_EQ(get(Scalar::kFp32, problem.lse.row(0, token, 4), 0), -INFINITY);
    EXPECT_EQ(std::count(problem.out.row(0, token, 0), problem.out.row(0, token + 1, 0), 0), problem.out.token_stride);
  }
}

TEST_P(CpuDecode, SkipsTheHolesOfSparseLists) {
  constexpr int kTopK = 300;
  for (const int threads : {1, 3}) {
    set_threads(threads);
    Case call({.lengths = {200, 200}, .format = Format::kFp8, .heads = 20, .q_len = 2});
    // The last list is all holes, and the one before starts with many.
    std::vector<int64_t> slots(size_t{4} * kTopK, -1);
    for (int i = 0; i < 3 * kTopK; ++i) {
      if (i % 5 != 0 && (i < 2 * kTopK || i % kTopK > 250)) slots[i] = call.slot(i % 2, i * 37 % 200);
    }
    call.problem.sparse = true;
    call.problem.causal = false;
    call.problem.map = {{slots.data(), true, true}, {}, {}, kTopK, int64_t{2} * kTopK, kTopK};
    call.check(GetParam());
  }
}

TEST_P(CpuDecode, CountsASinkOnceHoweverARequestIsSplit) {
  set_threads(3);
  Case call({.lengths = {700, 0, 3}, .heads = 3, .q_len = 2});
  const std::vector<float> sink = {8, -INFINITY, -3};
  call.problem.sink = sink.data();
  call.check(GetParam());
}

TEST_P(CpuDecode, HoldsOverTheRangeOfValuesAndScores) {
  for (const Format format : {Format::kBf16, Format::kFp8, Format::kMxfp4, Format::kFp8DsMla}) {
    for (const Scalar q_type : {Scalar::kBf16, Scalar::kFp32, Scalar::kE4m3}) {
      for (const float magnitude : {0x1p-40F, 0x1p40F}) {
        SCOPED_TRACE(testing::Message() << "format " << int(format) << ", query " << int(q_type) << ", " << magnitude);
        Case({.lengths = {260}, .format = format, .q_type = q_type, .score_spread = 50, .magnitude = magnitude})
            .check(GetParam());
      }
    }
  }
}

TEST_P(CpuDecode, SplitsLongRequestsAcrossThreads) {
  const Case call(
      {.lengths = {13000, 1, 0, 300}, .q_type = Scalar::kFp32, .heads = 2, .latent_dim = 32, .rope_dim = 0});
  for (const int threads : {1, 2, 7}) {
    set_threads(threads);
    call.check(GetParam());
    Case({.lengths = {900, 40}, .heads = 18}).check(GetParam());
  }
}

TEST_P(CpuDecode, KeepsNanWithinItsRequest) {
  for (const Format format : kTestedFormats) {
    SCOPED_TRACE(int(format));
    Case call({.lengths = {30, 20}, .format = format, .q_type = query_type_for(format)});
    const CacheRow row = call.cache.row(call.slot(0, 17));
    std::fill_n(row.scales != nullptr ? row.scales : row.latent,
                row.scales != nullptr && format != Format::kFp8DsMla ? 1 : 4,
                format == Format::kFp8Fnuz ? kFnuzNan : kPoison);
    decode({call.problem}, GetParam());
    EXPECT_TRUE(std::isnan(get(call.problem.out_type, call.out.data(), 40)));
    EXPECT_TRUE(std::isnan(get(Scalar::kFp32, call.lse.data(), 0)));
    call.check_request(1);
  }
}

TEST_P(CpuDecode, GivesInvariantBitsInAnyBatchOnAnyThreads) {
  Case alone({.lengths = {2100}, .heads = 2, .rope_dim = 0});
  Case among({.lengths = {9000, 8000, 3, 2100}, .heads = 2, .rope_dim = 0});
  alone.problem.batch_invariant = among.problem.batch_invariant = true;
  set_threads(1);
  alone.check(GetParam());
  set_threads(3);
  among.check(GetParam());
  EXPECT_TRUE(std::equal(alone.out.rbegin(), alone.out.rend(), among.out.rbegin()));
  EXPECT_TRUE(std::equal(alone.lse.rbegin(), alone.lse.rend(), among.lse.rbegin()));
}

TEST_P(CpuDecode, GivesTheSameBitsToCallersOnSeveralThreads) {
  set_threads(2);
  const Shape shape{.lengths = {500, 30}};
  const Case serial(shape);
  serial.check(GetParam());
  std::vector<std::jthread> callers(3);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      const Case call(shape);
      for (int round = 0; round < 5; ++round) {
        decode({call.problem}, GetParam());
        EXPECT_EQ(call.out, serial.out);
      }
    });
  }
}

}  // namespace
}  // namespace lkv::cpu::test
