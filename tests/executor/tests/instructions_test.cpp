// What instructions compute. The index arithmetic here is the statement of each lane layout.
#include <bit>
#include <cmath>
#include <cstring>
#include <fstream>
#include <random>

#include "arithmetic.hpp"
#include "device.hpp"

namespace lkv::executor {
namespace {

template <class T>
T get(const void* array, int index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(array) + index * sizeof(T), sizeof value);
  return value;
}

template <class T>
void set(void* array, int index, T value) {
  std::memcpy(static_cast<char*>(array) + index * sizeof(T), &value, sizeof value);
}

float bf16_at(const void* array, int index) {
  return std::bit_cast<float>(uint32_t{get<uint16_t>(array, index)} << 16);
}

float e4m3(int code, bool fnuz) {
  if (fnuz ? code == 0x80 : code % 128 == 127) return NAN;
  const int exponent = code >> 3 & 15, mantissa = code & 7;
  const float magnitude = std::ldexp(exponent == 0 ? 2.0F * mantissa : 8.0F + mantissa, exponent - (fnuz ? 11 : 10));
  return code < 128 ? magnitude : -magnitude;
}

bool same(float a, float b) { return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b); }

class Instructions : public Device {
 protected:
  Instructions() : Device("tests/instructions") {}

  void count_bytes_into_input() {
    for (int i = 0; i < 512; ++i) set<uint8_t>(in, i, i + i / 256);
  }

  std::string counts_of_strided_lds(int stride, unsigned blocks = 1) {
    const std::string path = testing::TempDir() + "latentkv_counts_" + std::to_string(getpid());
    setenv("LATENTKV_EXECUTOR_COUNTS", path.c_str(), 1);
    EXPECT_EQ(run("strided_lds", 64, stride, blocks), "");
    unsetenv("LATENTKV_EXECUTOR_COUNTS");
    std::string line;
    std::getline(std::ifstream(path), line);
    std::remove(path.c_str());
    return line;
  }

  std::mt19937 random{1};  // NOLINT(bugprone-random-generator-seed): a test must repeat
};
LKV_ON_BOTH_TARGETS(Instructions);

TEST_P(Instructions, CompiledArithmeticAgreesWithTheHost) {
  constexpr int kCases = kWords / arithmetic::kMaxResults;
  constexpr uint32_t kEdges[] = {0,          1,          0xffffffff, 0x80000000, 0x7fffffff, 0x3f800000,
                                 0x7f800000, 0x7f7fffff, 0x00800000, 0x007fffff, 0x477ff000, 0x4b000001};
  for (int round = 0; round < 8; ++round) {
    for (int i = 0; i < 3 * kCases; ++i) {
      const int kind = random() % 4;
      in[i] = kind == 0 ? kEdges[random() % std::size(kEdges)] : random() >> (kind == 1 ? random() % 32 : 0);
    }
    const bool uniform = round == 0;
    ASSERT_EQ(uniform ? run("case_for_each_block", 1, 0, kCases) : run("case_for_each_lane", 64, 0, kCases / 64), "");
    for (int i = 0; i < kCases; ++i) {
      const uint32_t* sources = in + 3 * i;
      uint32_t expected[arithmetic::kMaxResults];
      for (int result = 0, count = arithmetic::compute(sources, expected); result < count; ++result) {
        ASSERT_EQ(out[arithmetic::kMaxResults * i + result], expected[result])
            << "result " << result << " of " << sources[0] << ", " << sources[1] << ", " << sources[2];
      }
    }
  }
}

TEST_P(Instructions, PackedOperationsPickAndNegateHalves) {
  for (int i = 0; i < 256; ++i) set<float>(in, i, i);
  ASSERT_EQ(run("packed"), "");
  for (int i = 0; i < 128; ++i) EXPECT_EQ(get<float>(out, i), (i ^ 1) * -(128 + i) + 128 + (i & ~1));
}

TEST_P(Instructions, ValuesCrossLanes) {
  ASSERT_EQ(run("across_lanes"), "");
  const auto from = [&](int lane, uint32_t otherwise) { return lane < 0 || lane / 4 == 2 ? otherwise : in[lane]; };
  for (int lane = 0; lane < 64; ++lane) {
    if (lane / 4 == 2) continue;
    EXPECT_EQ(out[lane], in[lane ^ 3]);
    EXPECT_EQ(out[64 + lane], from(lane % 16 < 2 ? -1 : lane - 2, 7));
    EXPECT_EQ(out[128 + lane], lane / 16 % 2 == 1 ? 7 : from(lane % 16 == 15 ? -1 : lane + 1, 0));
    EXPECT_EQ(out[192 + lane], from(63 - lane, 0));
    EXPECT_EQ(out[256 + lane], from(lane ^ 16, 0));
    EXPECT_EQ(out[320 + lane], in[40] + lane);
  }
  EXPECT_EQ(out[8], 0xffffffff);
}

TEST_P(Instructions, MatrixProducts) {
  for (int form = 0; form < (is_gfx950() ? 4 : 2); ++form) {
    const int per_lane = form < 2 ? 4 : 8;
    float a[16][32], b[32][16], c[16][16];
    const auto draw = [&](int index) {
      const float value = static_cast<int>(random() % 33) - 16;
      const uint16_t half = std::bit_cast<uint16_t>(static_cast<_Float16>(value));
      set<uint16_t>(in, index, form % 2 == 1 ? half : std::bit_cast<uint32_t>(value) >> 16);
      return value;
    };
    for (int lane = 0; lane < 64; ++lane) {
      const int i = lane % 16, g = lane / 16;
      for (int j = 0; j < per_lane; ++j)
        a[i][per_lane * g + j] = draw(8 * lane + j), b[per_lane * g + j][i] = draw(512 + 8 * lane + j);
      for (int j = 0; j < 4; ++j) set<float>(in, 512 + 4 * lane + j, c[4 * g + j][i] = random() % 100);
    }
    ASSERT_EQ(run("mfma", 64, form), "");
    for (int index = 0; index < 256; ++index) {
      const int lane = index / 4, row = lane / 16 * 4 + index % 4, column = lane % 16;
      float sum = c[row][column];
      for (int k = 0; k < 4 * per_lane; ++k) sum += a[row][k] * b[k][column];
      ASSERT_EQ(get<float>(out, index), sum) << "form " << form;
    }
  }
}

TEST_P(Instructions, EachTargetWidensItsOwnFp8) {
  count_bytes_into_input();
  ASSERT_EQ(run("widen_fp8"), "");
  for (int code = 0; code < 256; ++code) EXPECT_TRUE(same(get<float>(out, code), e4m3(code, !is_gfx950()))) << code;
}

TEST_P(Instructions, BankConflictsAndBytesAreCounted) {
  // The write takes 8 phases. The read takes 4 phases of 16 lanes on gfx950, and 8 of 8 on gfx942.
  const std::string unconflicted = is_gfx950() ? R"("lds_cycles": 12, )" : R"("lds_cycles": 16, )";
  for (const int stride : {0, 16})
    EXPECT_TRUE(says(counts_of_strided_lds(stride), unconflicted + R"("lds_conflict_cycles": 0, "conflicts": {})"));
  const std::string counts = counts_of_strided_lds(256);
  EXPECT_TRUE(says(counts, std::string(R"("lds_conflict_cycles": )") + (is_gfx950() ? "60," : "56,")));
  EXPECT_TRUE(says(counts, R"("conflicts": {"ds_read_b128 )"));
  EXPECT_TRUE(says(counts, R"("global_bytes_read": 2048, "global_bytes_written": 1024, "peak_bytes_in_flight": 2048)"));
  EXPECT_TRUE(says(counts, R"("global_load_dwordx4": 2)"));
  EXPECT_TRUE(says(counts_of_strided_lds(16, 9), R"("die_bytes_read": 16384,)"));  // the ninth block shares the first's
}

TEST_P(Instructions, ALayoutCanBeMadeWrong) {
  setenv("LATENTKV_EXECUTOR_WRONG", "ds_bpermute", 1);
  EXPECT_EQ(run("across_lanes"), "");
  unsetenv("LATENTKV_EXECUTOR_WRONG");
  EXPECT_EQ(out[192], in[62]);
}

class Gfx950 : public Instructions {};
INSTANTIATE_TEST_SUITE_P(, Gfx950, testing::Values("gfx950"));

TEST_P(Gfx950, ScaledConversions) {
  constexpr float kE2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  count_bytes_into_input();
  ASSERT_EQ(run("widen_scaled"), "");
  for (int code = 0; code < 256; ++code) {
    const int lane = code / 4, byte = code % 4;
    EXPECT_TRUE(same(bf16_at(out, byte / 2 * 128 + 2 * lane + byte % 2), 4 * e4m3(code, false))) << code;
    for (const int half : {0, 1}) {
      const int nibble = code >> 4 * half & 15;
      EXPECT_TRUE(same(bf16_at(out, (2 + byte) * 128 + 2 * lane + half), (nibble < 8 ? 4 : -4) * kE2m1[nibble % 8]));
    }
  }
}

TEST_P(Gfx950, TransposingReads) {
  count_bytes_into_input();
  ASSERT_EQ(run("transpose"), "");
  for (int lane = 0; lane < 64; ++lane) {
    const int i = lane % 16, g = lane / 16;
    for (int j = 0; j < 4; ++j)
      EXPECT_EQ(get<uint16_t>(out, 4 * lane + j), get<uint16_t>(in, 4 * ((16 * g + 4 * j + i / 4) ^ 9) + i % 4));
    for (int j = 0; j < 8; ++j)
      EXPECT_EQ(get<uint8_t>(out, 512 + 8 * lane + j), get<uint8_t>(in, 8 * ((16 * g + 2 * j + i / 8) ^ 9) + i % 8));
  }
}

}  // namespace
}  // namespace lkv::executor
