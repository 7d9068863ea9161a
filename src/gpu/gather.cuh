// Expands the rows of some slots, or of a whole cache. gather_call.hpp tells how the work is shared.
#pragma once

#include <cmath>

#include "gpu/dequantize.cuh"
#include "gpu/gather_call.hpp"

namespace lkv::gpu {

// One lane's part of a task: an octet in each step of a piece.
template <class Wave>
class PieceReader {
 public:
  __device__ __forceinline__ PieceReader(const GatherCall& call, int64_t row, int32_t piece)
      : call_(call), rope_(piece >= call.latent_pieces) {
    const CacheView& cache = call.cache;
    const int32_t latent_width = call.coding.latent_width(cache);
    column_ = (piece - (rope_ ? call.latent_pieces : 0)) * kPieceValues + Wave::lane() % kRowLanes * kOctet;
    left_ = (rope_ ? call.coding.rope_width(cache) : latent_width) - column_;
    column_in_row_ = column_ + (rope_ ? latent_width : 0);

    Wave::pdl_wait();
    slot_ = call.slots ? call.slots[row] : row;
    place_ = call.by_page_size(max<int64_t>(slot_, 0));
    out_ = (call.slots ? call.out.row(row, 0) : call.out.row(place_.page, place_.offset)) +
           column_in_row_ * bytes_of(call.type);
  }

  __device__ __forceinline__ void run() const {
    if (slot_ < 0 || place_.page >= call_.cache.pages) return fill(slot_ < 0 ? 0 : NAN);
    const Segment segment = rope_ ? call_.coding.segments.rope : call_.coding.segments.latent;
    switch (segment.coding) {
      case Coding::kPlain:
        if (segment.codec == Codec::kBf16) return expand<Codec::kBf16>();
        return segment.codec == Codec::kFp16 ? expand<Codec::kFp16>() : expand<Codec::kFp32>();
      case Coding::kTensorE4m3:
      case Coding::kUnscaledE4m3:  // its cache's tensor scale is 1
        return expand<Codec::kE4m3, ScaleKind::kPerTensor>();
      case Coding::kFloatBlockE4m3:
        return expand<Codec::kE4m3, ScaleKind::kFloatBlocks>();
      case Coding::kE8m0BlockE4m3:
        return expand<Codec::kE4m3, ScaleKind::kE8m0Blocks>();
      case Coding::kE8m0BlockE2m1:
        return expand<Codec::kE2m1, ScaleKind::kE8m0Blocks>();
      case Coding::kE4m3BlockE2m1:
        return expand<Codec::kE2m1, ScaleKind::kE4m3Blocks>();
      case Coding::kTensorFnuz:
        if constexpr (kMayMeetFnuz) expand<Codec::kFnuz, ScaleKind::kPerTensor>();
        return;
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ bool has(int step) const { return step * kStepValues < left_; }

  template <Codec Codes, ScaleKind Scale = ScaleKind::kNone>
  __device__ __forceinline__ void expand() const {
    using Stored = StoredOctet<Codes, Scale>;
    constexpr int kOctetBytes = 4 * Stored::kWords;
    constexpr int kInFlight = Codes == Codec::kFp32 ? 1 : kPieceSteps;  // fp32 would cost every format its occupancy
    const CacheView& cache = call_.cache;
    const uint8_t* codes =
        (rope_ ? cache.rope : cache.latent).row(place_.page, place_.offset) + column_ / kOctet * kOctetBytes;
    const uint8_t* scales = cache.scales.row(place_.page, place_.offset);

    LKV_KEEP_ROLLED
    for (int first = 0; first < kPieceSteps; first += kInFlight) {
      Stored stored[kInFlight] = {};
      const auto for_each_step = [&](auto work) {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (has(first + i)) work(stored[i], first + i);
        }
      };
      const auto codes_of = [&](int step) { return codes + step * kRowLanes * kOctetBytes; };
      if (reinterpret_cast<uintptr_t>(codes) % kOctetBytes == 0) {
        for_each_step([&](Stored& octet, int step) { octet.template load_codes<true>(codes_of(step)); });
      } else {
        for_each_step([&](Stored& octet, int step) { octet.template load_codes<false>(codes_of(step)); });
      }
      for_each_step([&](Stored& octet, int step) {
        octet.load_scale(scales, call_.coding.blocks.index_of(column_in_row_ + step * kStepValues));
      });
      const float tensor_scale = Scale == ScaleKind::kPerTensor ? cache.tensor_scale.get() : 1;
      for_each_step([&](Stored& octet, int step) { store(octet.template values<Wave>(tensor_scale), step); });
    }
  }

  __device__ __forceinline__ void fill(float value) const {
    LKV_KEEP_ROLLED
    for (int step = 0; step < kPieceSteps && has(step); ++step)
      store(Octet::of([&](int /*i*/) { return value; }), step);
  }

  __device__ __forceinline__ void store(const Octet& octet, int step) const {
    auto* packets = reinterpret_cast<Packet<4>*>(out_);
    if (call_.type == Scalar::kBf16) {
      packets[step * kRowLanes] = PlainOctet::encode<Wave>(octet, Scalar::kBf16).first;
    } else if (call_.type == Scalar::kFp16) {
      packets[step * kRowLanes] = PlainOctet::encode<Wave>(octet, Scalar::kFp16).first;
    } else {
      reinterpret_cast<PlainOctet*>(out_)[step * kRowLanes] = bits_as<PlainOctet>(octet);
    }
  }

  const GatherCall& call_;
  bool rope_;
  int32_t column_;  // of the first octet, in its segment
  int32_t column_in_row_;
  int32_t left_;  // values from there to the end of the segment
  SlotDivider::Place place_;
  int64_t slot_;
  uint8_t* out_;
};

template <class Wave>
__device__ __forceinline__ void gather(const GatherCall& call) {
  constexpr int kWaveRows = Wave::kLanes / kRowLanes;
  int64_t row = Wave::lane() / kRowLanes;
  // Counted from the first piece of `row`, a wave's next task never needs a 64-bit division.
  for (int32_t task = Wave::block() * Wave::count() + Wave::index();; task += Wave::blocks() * Wave::count()) {
    const int32_t passed = call.by_pieces(task);
    row += passed * kWaveRows;
    task -= passed * call.pieces;
    if (row >= call.rows) return;
    PieceReader<Wave>(call, row, task).run();
  }
}

}  // namespace lkv::gpu
