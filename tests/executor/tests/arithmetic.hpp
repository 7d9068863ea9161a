// Plain C++ that is compiled for the device and for the host. The compiler picks the instructions, so their agreement
// holds the executor to LLVM's knowledge of them.
#pragma once

#include <cstdint>

#ifdef __HIP__
#define LKV_BOTH __device__ __forceinline__
#else
#define LKV_BOTH inline
#endif

namespace arithmetic {

constexpr int kMaxResults = 128;

struct Results {
  uint32_t* next;

  // A card's NaN has other bits than the host's.
  template <class T>
  LKV_BOTH void put(T value) {
    if constexpr (sizeof(T) == 8) {
      *next++ = value, *next++ = value >> 32;
    } else if constexpr (static_cast<T>(0.5) > 0 && sizeof(T) > 1) {
      *next++ =
          __builtin_isnan(static_cast<float>(value)) ? 1 : __builtin_bit_cast(uint32_t, static_cast<float>(value));
    } else {
      *next++ = value;
    }
  }

  template <class... T>
  LKV_BOTH void operator()(T... values) {
    (put(values), ...);
  }
};

template <class T>
LKV_BOTH T smaller(T a, T b) {
  return a < b ? a : b;
}

LKV_BOTH void on_words(uint32_t a, uint32_t b, uint32_t c, Results& put) {
  const int32_t x = a, y = b, z = c;
  put(a + b + c, a - b, a * b + c, (a << 3) + b, (a + b) << 5, (a ^ b) + c, a / (b | 1), a % (b | 1), x / 7,
      a + 0x7abc);
  put(a << b % 32, a >> b % 32, x >> b % 32, a >> 7 & 0x1ff, x << 9 >> 20, a << 11 | b >> 21, (a & c) | (b & ~c),
      ~(a ^ b));
  put(smaller(smaller(x, y), z), smaller(a, b), x > y ? x : y, a > b ? a - b : 0, x < 0 ? -a : a, x >= -3000 ? b : c);
  put(__builtin_popcount(a), __builtin_clz(a | 1), __builtin_ctz(a | 1 << 30), __builtin_bswap32(a), a | 1 << 20);
  put((a & 0xffffff) * (b >> 8), (x >> 20) * (y >> 20) + (z >> 9), (a >> 16) + (b >> 8 & 0xff), (a & 0xffff) | b << 16);
  put(static_cast<int8_t>(a >> 8) * static_cast<int16_t>(b), static_cast<uint16_t>((a & 0xffff) * (b & 0xffff) + c),
      smaller<int16_t>(a, b >> 16), static_cast<uint8_t>(a >> 16) < static_cast<uint8_t>(b));
}

LKV_BOTH void on_pairs(uint32_t a, uint32_t b, uint32_t c, Results& put) {
  const uint64_t p = uint64_t{a} << 32 | b, q = uint64_t{c} << 32 | a;
  const int64_t s = p, t = q;
  put(p + q, p - q, p * q, p / (q >> c % 64 | 1), s % 1000003, p << c % 64, p >> c % 64, s >> c % 64, p * 8 + q);
  put(uint64_t{a} * b + q, int64_t{static_cast<int32_t>(a)} * static_cast<int32_t>(b), smaller(s, t), p < q, p == q);
}

LKV_BOTH void on_floats(uint32_t a, uint32_t b, uint32_t c, Results& put) {
  const auto x = __builtin_bit_cast(float, a), y = __builtin_bit_cast(float, b), z = __builtin_bit_cast(float, c);
  put(x + y, x - __builtin_fabsf(y), -x * z, __builtin_fmaf(x, y, z), __builtin_fmaf(y, 3.25F, -z), x / y, 1 / z);
  put(__builtin_floorf(x), __builtin_rintf(y), __builtin_truncf(z), __builtin_copysignf(x, y), __builtin_sqrtf(x));
  put(x < y, !(x >= z), x == y, __builtin_isinf(x) != 0, __builtin_isnormal(y),
      __builtin_ldexpf(x, static_cast<int8_t>(c)));
  put(static_cast<float>(a), static_cast<float>(static_cast<int32_t>(b)), static_cast<float>(c >> 8 & 0xff),
      __builtin_fabsf(x) < 1e9F ? static_cast<int32_t>(x) : 0);
  const auto g = __builtin_bit_cast(_Float16, static_cast<uint16_t>(a)),
             h = __builtin_bit_cast(_Float16, static_cast<uint16_t>(b >> 16));
  put(static_cast<_Float16>(x), static_cast<_Float16>(g + h), static_cast<_Float16>(g * h), g < h,
      __builtin_fmaf(static_cast<float>(g), static_cast<float>(h), z));
}

// Writes up to kMaxResults words, and returns their number.
LKV_BOTH int compute(const uint32_t* in, uint32_t* out) {
  const uint32_t a = in[0], b = in[1], c = in[2];
  Results put{out};
  on_words(a, b, c, put);
  on_pairs(a, b, c, put);
  on_floats(a, b, c, put);
  return put.next - out;
}

}  // namespace arithmetic
