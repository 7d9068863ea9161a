// Vector arithmetic for any instruction set, on the compiler's generic vector types.
//
// The headers in this folder are compiled once for each set. All that they define is always inlined or is a template
// on a type of the set's own, so no two sets share a symbol.
//
// A set is a type `Isa` with the vector types Floats, Ints and Doubles; `multiply_add` for the first and the last; the
// four block readers of ScalarBlocks; and the sizes that the kernels ask of it.
#pragma once

#include <cstdint>
#include <utility>

#include "cpu/routines.hpp"

#define LKV_UNROLLED _Pragma("GCC unroll 32")

namespace lkv::cpu {

template <class T>
LKV_SHARED T load(const void* source) {
  T value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
LKV_SHARED void store(void* target, T value) {
  __builtin_memcpy(target, &value, sizeof value);
}

template <class Vector>
constexpr int kLanesOf = sizeof(Vector) / sizeof(Vector{}[0]);

template <class Isa>
constexpr int kLanes = kLanesOf<typename Isa::Floats>;

// Subtracting zero changes no value, -0 included, so only the broadcast is left.
template <class Vector, class Element>
LKV_SHARED Vector splat(Element value) {
  return value - Vector{};
}

// The sums of neighbouring lanes: those of `first`, then those of `second`.
template <class Vector, size_t... Lane>
LKV_SHARED Vector pair_sums(Vector first, Vector second, std::index_sequence<Lane...> /*lanes*/) {
  return __builtin_shufflevector(first, second, (2 * Lane)...) +
         __builtin_shufflevector(first, second, (2 * Lane + 1)...);
}

// Lane i is the sum of the lanes of vector_at(i).
template <class Vector, int Count = kLanesOf<Vector>, class VectorAt>
LKV_SHARED Vector sums_of_lanes(const VectorAt& vector_at, int first = 0) {
  if constexpr (Count == 1) {
    return vector_at(first);
  } else {
    return pair_sums(sums_of_lanes<Vector, Count / 2>(vector_at, first),
                     sums_of_lanes<Vector, Count / 2>(vector_at, first + Count / 2),
                     std::make_index_sequence<kLanesOf<Vector>>{});
  }
}

// 32 consecutive values of a row.
template <class Isa>
struct Block {
  static constexpr int kVectors = kBlock / kLanes<Isa>;
  typename Isa::Floats vectors[kVectors];

  [[nodiscard]] LKV_SHARED Block times(float factor) const { return halves_times(factor, factor); }

  [[nodiscard]] LKV_SHARED Block halves_times(float first, float second) const {
    Block scaled;
    LKV_UNROLLED for (int i = 0; i < kVectors; ++i) scaled.vectors[i] =
        vectors[i] * (i < kVectors / 2 ? first : second);
    return scaled;
  }

  LKV_SHARED void store_to(float* target) const {
    LKV_UNROLLED for (int i = 0; i < kVectors; ++i) store(target + i * kLanes<Isa>, vectors[i]);
  }
};

// e^x for x up to 88, within 2e-7. It is 0 where it would be subnormal, and NaN for NaN.
template <class Isa, class Floats = typename Isa::Floats>
LKV_SHARED Floats exponential(Floats x) {
  constexpr float kRounder = 0x1.8p23F + 127;  // leaves the nearest integer, biased, in the low bits of a sum
  const Floats rounded = Isa::multiply_add(x, splat<Floats>(1.44269504F), splat<Floats>(kRounder));
  const Floats twos = rounded - kRounder;
  Floats rest = Isa::multiply_add(twos, splat<Floats>(-0.693359375F), x);  // ln 2 in two parts, the first one short
  rest = Isa::multiply_add(twos, splat<Floats>(2.12194440e-4F), rest);
  Floats series = splat<Floats>(1.0F / 720);
  constexpr float kCoefficients[] = {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F};
  LKV_UNROLLED for (const float term : kCoefficients) series = Isa::multiply_add(series, rest, splat<Floats>(term));
  const Floats result = series * bits_as<Floats>(bits_as<typename Isa::Ints>(rounded) << 23);
  return x < -87.0F ? Floats{} : result;
}

// A Rows x Columns block of vector sums that stays in registers: the micro-kernel of both products. `Product` has the
// types Sum and Operand, `broadcast` and `multiply_add`.
template <class Product, int Rows, int Columns>
struct RegisterBlock {
  using Operand = typename Product::Operand;
  using Sum = typename Product::Sum;
  static constexpr int kWidth = kLanesOf<Sum>;

  Sum sums[Rows][Columns];

  LKV_SHARED RegisterBlock() {
    each([](Sum& sum, int /*row*/, int /*column*/) { sum = Sum{}; });
  }

  // sums[i][j] += scalars[i * stride] * vectors[j]
  template <class Element>
  LKV_SHARED void add_outer_product(const Element* scalars, int stride, const Operand (&vectors)[Columns]) {
    LKV_UNROLLED for (int i = 0; i < Rows; ++i) {
      const Operand scalar = Product::broadcast(scalars + i * stride);
      LKV_UNROLLED for (int j = 0; j < Columns; ++j) sums[i][j] = Product::multiply_add(scalar, vectors[j], sums[i][j]);
    }
  }

  // The same, with the vectors in memory.
  template <class Element>
  LKV_SHARED void add_outer_product(const Element* scalars, int stride, const Element* source) {
    Operand vectors[Columns];
    LKV_UNROLLED for (int j = 0; j < Columns; ++j) vectors[j] = load<Operand>(source + j * kWidth);
    add_outer_product(scalars, stride, vectors);
  }

  template <class Visit>
  LKV_SHARED void each(const Visit& visit) {
    LKV_UNROLLED for (int i = 0; i < Rows; ++i) {
      LKV_UNROLLED for (int j = 0; j < Columns; ++j) visit(sums[i][j], i, j);
    }
  }

  // What add_to will touch.
  LKV_SHARED static void prefetch(const float* target, int64_t stride) {
    LKV_UNROLLED for (int i = 0; i < Rows; ++i) {
      LKV_UNROLLED for (int j = 0; j < Columns * kWidth; j += kLineFloats) __builtin_prefetch(target + i * stride + j);
    }
  }

  LKV_SHARED void add_to(float* target, int64_t stride) {
    each([&](Sum sum, int row, int column) {
      float* place = target + row * stride + column * kWidth;
      store(place, load<Sum>(place) + sum);
    });
  }
};

template <class Isa, class Vector>
struct FusedProduct {
  using Sum = Vector;
  using Operand = Vector;

  template <class Element>
  LKV_SHARED static Vector broadcast(const Element* scalar) {
    return splat<Vector>(*scalar);
  }
  LKV_SHARED static Vector multiply_add(Vector a, Vector b, Vector sum) { return Isa::multiply_add(a, b, sum); }
};

// Calls body.template operator()<count>(), for a count from 1 to Most.
template <int Most, class Body>
LKV_SHARED void with_constant(int count, const Body& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body.template operator()<Most>();
}

}  // namespace lkv::cpu
