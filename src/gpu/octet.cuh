// Eight neighbouring values of a row: what one thread of these kernels works on.
#pragma once

#include <cstdint>

#include "core/format/codec.hpp"
#include "core/views.hpp"

namespace lkv::gpu {

constexpr int kOctet = 8;

template <int Words>
struct alignas(4 * Words) Packet {
  uint32_t word[Words];
};

// One access where the address is aligned and all the bytes are `wanted`, else one for each byte. The rest reads as 0.
template <int Words>
__device__ __forceinline__ Packet<Words> load_packet(const uint8_t* from, int wanted = 4 * Words) {
  if (wanted >= 4 * Words && reinterpret_cast<uintptr_t>(from) % (4 * Words) == 0) {
    return *reinterpret_cast<const Packet<Words>*>(from);
  }
  Packet<Words> packet{};
#pragma unroll
  for (int i = 0; i < 4 * Words; ++i) {
    if (i < wanted) packet.word[i / 4] |= uint32_t{from[i]} << 8 * (i % 4);
  }
  return packet;
}

template <int Words>
__device__ __forceinline__ void store_packet(uint8_t* to, const Packet<Words>& packet, int wanted = 4 * Words) {
  if (wanted >= 4 * Words && reinterpret_cast<uintptr_t>(to) % (4 * Words) == 0) {
    *reinterpret_cast<Packet<Words>*>(to) = packet;
    return;
  }
#pragma unroll
  for (int i = 0; i < 4 * Words; ++i) {
    if (i < wanted) to[i] = static_cast<uint8_t>(packet.word[i / 4] >> 8 * (i % 4));
  }
}

template <int Words>
__device__ __forceinline__ uint16_t code_at(const Packet<Words>& packet, int i) {
  constexpr int kBits = 4 * Words;
  return (packet.word[i * kBits / 32] >> (i * kBits % 32)) & ((1U << kBits) - 1);
}

struct Octet {
  float value[kOctet];

  template <class Value>
  __device__ __forceinline__ static Octet of(Value value_of) {
    Octet octet;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) octet.value[i] = value_of(i);
    return octet;
  }

  // Eight codes of `Bits` bits take `Bits` bytes. encode_pair(low, high) gives two of them.
  template <int Bits, class Encode>
  [[nodiscard]] __device__ __forceinline__ Packet<Bits / 4> pack(Encode encode_pair) const {
    Packet<Bits / 4> packet{};
#pragma unroll
    for (int i = 0; i < kOctet; i += 2)
      packet.word[i * Bits / 32] |= encode_pair(value[i], value[i + 1]) << (i * Bits % 32);
    return packet;
  }
};

// An octet as it lies in an array of bf16, fp16 or fp32. Only fp32 uses the second packet.
struct PlainOctet {
  Packet<4> first;
  Packet<4> second;

  // `count` is how many values are left in the row.
  __device__ __forceinline__ static PlainOctet load(const uint8_t* row, int64_t column, Scalar type,
                                                    int count = kOctet) {
    const uint8_t* from = row + column * bytes_of(type);
    const int bytes = min(count, int{kOctet}) * bytes_of(type);
    return {load_packet<4>(from, bytes), type == Scalar::kFp32 ? load_packet<4>(from + 16, bytes - 16) : Packet<4>{}};
  }

  __device__ __forceinline__ void store(uint8_t* row, int64_t column, Scalar type, int count = kOctet) const {
    uint8_t* to = row + column * bytes_of(type);
    const int bytes = min(count, int{kOctet}) * bytes_of(type);
    store_packet(to, first, bytes);
    if (type == Scalar::kFp32) store_packet(to + 16, second, bytes - 16);
  }

  template <class Wave>
  __device__ __forceinline__ static PlainOctet encode(const Octet& octet, Scalar type) {
    if (type == Scalar::kBf16)
      return {octet.pack<16>([](float x, float y) { return Wave::bf16x2_from_floats(x, y); }), {}};
    if (type == Scalar::kFp16)
      return {octet.pack<16>([](float x, float y) { return Wave::f16x2_from_floats(x, y); }), {}};
    return bits_as<PlainOctet>(octet);
  }

  template <class Wave>
  [[nodiscard]] __device__ __forceinline__ Octet decode(Scalar type) const {
    if (type == Scalar::kBf16) return Octet::of([&](int i) { return from_bf16(code_at(first, i)); });
    if (type == Scalar::kFp16) return Octet::of([&](int i) { return Wave::floats_from_f16x2(code_at(first, i)).x; });
    return bits_as<Octet>(*this);
  }
};

}  // namespace lkv::gpu
