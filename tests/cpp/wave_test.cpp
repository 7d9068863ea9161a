// The vendor-neutral GPU code, on waves of 32 and of 64 lanes.
#include "host_wave.hpp"
// The vector types above must come first.
#include "cpu_case.hpp"
#include "gpu/append.cuh"
#include "gpu/combine.cuh"
#include "gpu/gather.cuh"
#include "gpu/merge.cuh"

namespace lkv::test {
namespace {

using cpu::test::OwnedCache;

template <class Wave>
class GpuCode : public testing::Test {};
using Waves = testing::Types<HostWave<32>, HostWave<64>>;
TYPED_TEST_SUITE(GpuCode, Waves);

uint8_t* bytes(void* data) { return static_cast<uint8_t*>(data); }

// Part p holds p + column / 64 and has the weight p + 1.
float value_in_part(int part, int column) { return static_cast<float>(part) + static_cast<float>(column) / 64; }
float total_weight(int parts) { return static_cast<float>(parts * (parts + 1)) / 2; }
float merged_value(int parts, int column) { return value_in_part(0, column) + static_cast<float>(parts - 1) * 2 / 3; }

TYPED_TEST(GpuCode, AppendAndDequantizeAgreeWithTheCpu) {
  constexpr int32_t kLatent = 640;  // more than one wave of either width, and no multiple of one
  constexpr int32_t kRope = 32;
  constexpr int32_t kWidth = kLatent + kRope;
  constexpr int64_t kStride = kWidth * sizeof(float);
  std::vector<float> source(size_t{2} * kWidth);
  for (int i = 0; i < 2 * kWidth; ++i) source[i] = std::ldexp(std::sin(static_cast<float>(i)), i / 32 % 7 - 4);
  const SourceRows rows{{bytes(source.data()), kStride, kStride},
                        {bytes(&source[kLatent]), kStride, kStride},
                        2,
                        1,
                        kLatent,
                        kRope,
                        Scalar::kFp32};
  for (const Format id : cpu::test::kTestedFormats) {
    const FormatRow& format = format_row(id);
    const OwnedCache expected(format.format, 1, 2, kLatent, kRope);
    cpu::append({expected.view, rows, {}}, cpu::kPortableRoutines.rows);
    const OwnedCache cache(format.format, 1, 2, kLatent, kRope);
    TypeParam::run([&] { gpu::append<TypeParam>(gpu::AppendCall({cache.view, rows, {}, format.has_tensor_scale()})); });
    EXPECT_TRUE(cache.latent == expected.latent && cache.rope == expected.rope && cache.scales == expected.scales)
        << format.name;

    std::vector<float> values(source.size());
    const DequantizeJob job{cache.view, {bytes(values.data()), 2 * kStride, kStride}};
    TypeParam::run([&] { gpu::gather<TypeParam>(gpu::GatherCall(job)); });
    for (int i = 0; i < 2 * kWidth; ++i) ASSERT_EQ(values[i], expected.value(i / kWidth, i % kWidth)) << format.name;
  }
}

TYPED_TEST(GpuCode, MergeWeighsTheParts) {
  constexpr int kParts = 6;
  constexpr int kWidth = 531;
  std::vector<std::vector<float>> outs(kParts + 1, std::vector<float>(kWidth));
  std::vector<float> lses(kParts + 1);
  std::vector<Partial> parts(kParts + 1);
  for (int part = 0; part <= kParts; ++part) {
    for (int i = 0; i < kWidth; ++i) outs[part][i] = value_in_part(part, i);
    lses[part] = std::log(static_cast<float>(part + 1));
    parts[part] = {{bytes(outs[part].data())}, {bytes(&lses[part])}};
  }
  TypeParam::run(
      [&] { gpu::merge<TypeParam, Scalar::kFp32, 4>({kParts, 1, 1, 1, kWidth}, parts.data(), parts.back()); });
  for (int i = 0; i < kWidth; ++i) ASSERT_NEAR(outs.back()[i], merged_value(kParts, i), 1e-5);
  EXPECT_NEAR(lses.back(), std::log(total_weight(kParts)), 1e-6);
}

TYPED_TEST(GpuCode, CombineMergesWhatTheEpilogueStored) {
  constexpr gpu::PartialLayout kLayout{.rows = 1, .row_packets = 8};
  for (const int splits : {2, 5, 19, 132, 300}) {
    std::vector<uint4> workspace(static_cast<size_t>(splits) * kLayout.bytes() / sizeof(uint4));
    for (int part = 0; part < splits; ++part) {
      uint8_t* slot = bytes(workspace.data()) + int64_t{part} * kLayout.bytes();
      for (int packet = 0; packet < kLayout.row_packets; ++packet) {
        gpu::Columns columns;
        for (int i = 0; i < gpu::kPacketColumns; ++i) columns[i] = value_in_part(part, packet * 8 + i);
        gpu::write_partial<TypeParam>(slot, kLayout, packet, columns, 1);
      }
      cpu::test::put(Scalar::kFp32, slot + kLayout.log_sums(), 0, std::log2(static_cast<float>(part + 1)));
    }

    std::array<uint4, kLayout.row_packets> out{};
    float lse = 0;
    gpu::Call call;
    call.partials = bytes(workspace.data());
    call.schedule.by_heads = Divider(call.problem.heads = 1);
    call.problem.out = {bytes(out.data())};
    call.problem.lse = {bytes(&lse)};
    call.problem.out_type = Scalar::kFp16;
    WorkItem item;
    item.rows = 1;
    TypeParam::run([&] {
      gpu::combine_slices<TypeParam, TypeParam::kLanes>(call, kLayout, item, {.count = splits}, 0, splits,
                                                        TypeParam::lane(), [] { return true; });
    });
    for (int i = 0; i < 64; ++i) {
      const float expected = merged_value(splits, i);
      ASSERT_NEAR(cpu::test::get(Scalar::kFp16, bytes(out.data()), i), expected, expected * 0x1p-10) << splits;
    }
    EXPECT_NEAR(lse, std::log(total_weight(splits)), 1e-5);
  }
}

}  // namespace
}  // namespace lkv::test
