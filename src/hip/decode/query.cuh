// A wave's query rows as the right operand of the first product. A lane keeps one row throughout.
#pragma once

#include "gpu/addressing.cuh"
#include "hip/decode/traits.cuh"
#include "hip/dequant/fp16.cuh"

namespace lkv::hip {

// A fragment is 32 columns: one packet from each group of 16 lanes.
constexpr int kFragmentPackets = Wave::kLanes / kMfmaSide;
constexpr int kLatentFragments = kLatentPackets / kFragmentPackets;
constexpr int kFragments = (kLatentPackets + kRopePackets) / kFragmentPackets;

// The lanes that hold the two terms of a split query's row lie this far apart.
constexpr int kTermLanes = kWaveRows / 2;

template <class T>
class Query {
 public:
  __device__ Query(const DecodeArguments& arguments, gpu::QueryRow row) {
    const Problem& problem = arguments.call.problem;
    float unit = 1;
    if (is_fp8(problem.q_type)) {
      load_fp8(problem, row);
      unit = problem.q_type == Scalar::kE4m3 ? unit_of(Codec::kE4m3) : unit_of(Codec::kFnuz);
    } else {
      load(problem, row, fragments_);
      if (T::kQuantized && arguments.splits_query) {
        change_pairs([](uint32_t pair) { return bf16_term(pair, mfma_index() >= kTermLanes); });
      }
    }
#pragma unroll
    for (Packet& fragment : fragments_) keep_in_agprs(fragment);
    factor_ = problem.sm_scale * gpu::kLog2E * (problem.q_scale.get() * unit) * T::tensor_scale(problem.cache);
  }

  [[nodiscard]] __device__ const Packet* fragments() const { return fragments_; }

  // From a product to a score in base 2.
  [[nodiscard]] __device__ float factor() const { return factor_; }

 private:
  // The columns come in the order that the keys have in LDS.
  template <class Stored>
  __device__ static void load(const Problem& problem, gpu::QueryRow row, Stored (&packets)[kFragments]) {
    const int group = fresh(mfma_group()) & (kFragmentPackets - 1);
    const uint8_t* first_half = row.in(problem.q_latent);
    const uint8_t* second_half = problem.cache.latent_dim == kLatentColumns ? first_half : kZeros;
#pragma unroll
    for (int i = 0; i < kLatentFragments; ++i) {
      const uint32_t packet = packet_at<T::kRun>(i * kFragmentPackets) + group * T::kRun;
      packets[i] = load_global<Stored>((i < kLatentFragments / 2 ? first_half : second_half) + packet * sizeof(Stored));
    }
#pragma unroll
    for (int i = kLatentFragments; i < kFragments; ++i) {
      const int packet = packet_at<kLaneRopePackets>((i - kLatentFragments) * kFragmentPackets + group);
      const bool is_there = packet * kPacketColumns < problem.cache.rope_dim;
      packets[i] = load_global<Stored>((is_there ? row.in(problem.q_rope) : kZeros) + packet * sizeof(Stored));
    }
  }

  __device__ void load_fp8(const Problem& problem, gpu::QueryRow row) {
    Words<2> codes[kFragments];
    load(problem, row, codes);
    if (problem.q_type == Scalar::kE4m3) {
      widen<Codec::kE4m3>(codes);
    } else {
      widen<Codec::kFnuz>(codes);
    }
    if constexpr (T::kOperand == Codec::kFp16) {
      change_pairs([](uint32_t pair) {
        const float2 values = floats_from_bf16_pair(pair);
        return rounded_pair<Codec::kFp16>(values.x, values.y);
      });
    }
  }

  template <Codec Stored>
  __device__ void widen(const Words<2> (&codes)[kFragments]) {
    NanMarks nans;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) fragments_[i] = widen_fp8<Stored>(codes[i], nans);
    nans.apply(fragments_[0]);
  }

  template <class Change>
  __device__ void change_pairs(Change change) {
#pragma unroll
    for (Packet& packet : fragments_) packet = {change(packet.x), change(packet.y), change(packet.z), change(packet.w)};
  }

  Packet fragments_[kFragments];
  float factor_;
};

}  // namespace lkv::hip
