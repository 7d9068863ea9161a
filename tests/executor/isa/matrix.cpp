// The 16x16 MFMAs on 16-bit types. Their sums are made in float64 and rounded once; a card's rounding is not known.
//
// Lane 16 g + i holds row i of A and column i of B, from k = g K / 4 on. Its register j of the result is D[4 g + j][i].
#include "isa/vector.hpp"
#include "machine/wave.hpp"

namespace lkv::executor {
namespace {

constexpr int kSide = 16, kGroups = kLanes / kSide, kResultRegisters = 4;

using HalfRow [[gnu::vector_size(kSide / 2 * sizeof(double)), gnu::may_alias]] = double;

float from_bf16(u32 bits) { return std::bit_cast<float>(bits << 16); }

// Without _Float16, whose conversions don't vectorize.
float from_f16(u32 bits) {
  const u32 magnitude = (bits & 0x7fff) << 13, sign = (bits & 0x8000) << 16;
  const u32 finite = std::bit_cast<u32>(std::bit_cast<float>(magnitude) * 0x1p112F);
  return std::bit_cast<float>(sign | (magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite));
}

// Row k of `values` belongs to one k of the product, in an order that is the same for A and B.
template <auto Widen, int K>
void widen_operand(const Wave& wave, const Operand& operand, double* __restrict values) {
  if (operand.kind != Operand::kVector) fault("unknown operands: A and B must be in vector registers");
  for (int reg = 0; reg < K / kGroups / 2; ++reg) {
    const u32* pairs = wave.v[operand.first + reg];
    for (int lane = 0; lane < kLanes; ++lane) {
      values[2 * reg * kLanes + lane] = Widen(pairs[lane]);
      values[(2 * reg + 1) * kLanes + lane] = Widen(pairs[lane] >> 16);
    }
  }
}

template <auto Widen, int K>
void multiply(Wave& wave, const Instruction& instruction) {
  if (wave.exec() != kAllLanes) fault("inactive lanes: an MFMA ignores the execution mask");
  alignas(64) double a[K * kSide], b[K * kSide];
  widen_operand<Widen, K>(wave, instruction.operands[1], a);
  widen_operand<Widen, K>(wave, instruction.operands[2], b);

  alignas(64) double products[kResultRegisters][kLanes];
  for (int lane = 0; lane < kLanes; lane += kSide) {
    const double* rows = a + lane / kSide * kResultRegisters;
    HalfRow left[kResultRegisters] = {}, right[kResultRegisters] = {};
    for (int k = 0; k < K; ++k) {
      const auto* columns = reinterpret_cast<const HalfRow*>(b + k * kSide);
#pragma GCC unroll 4
      for (int j = 0; j < kResultRegisters; ++j) {
        left[j] += rows[k * kSide + j] * columns[0];
        right[j] += rows[k * kSide + j] * columns[1];
      }
    }
#pragma GCC unroll 4
    for (int j = 0; j < kResultRegisters; ++j) {
      auto* sums = reinterpret_cast<HalfRow*>(&products[j][lane]);
      sums[0] = left[j], sums[1] = right[j];
    }
  }

  alignas(64) float result[kResultRegisters][kLanes];
  Operand addend = instruction.operands[3];
  for (int j = 0; j < kResultRegisters; ++j, ++addend.first) {
    LaneValues room;
    const u32* c = lanes_of(wave, addend, Type::kF32, room);
    for (int lane = 0; lane < kLanes; ++lane) result[j][lane] = products[j][lane] + lane_value<float>(c, lane);
  }
  std::memcpy(wave.v[instruction.operands[0].first], result, sizeof result);
}

}  // namespace

void add_matrix(Table& table) {
  add(table, "v_mfma_f32_16x16x16_bf16", {multiply<from_bf16, 16>});
  add(table, "v_mfma_f32_16x16x32_bf16", {multiply<from_bf16, 32>});
  add(table, "v_mfma_f32_16x16x16_f16", {multiply<from_f16, 16>});
  add(table, "v_mfma_f32_16x16x32_f16", {multiply<from_f16, 32>});
}

}  // namespace lkv::executor
