// For any CPU: 128-bit vectors where the compiler finds some.
#include "cpu/kernels/float_routines.hpp"

namespace lkv::cpu {
namespace {

struct Portable : ScalarBlocks<Portable> {
  using Floats = float __attribute__((vector_size(16)));
  using Ints = int32_t __attribute__((vector_size(16)));
  using Doubles = double __attribute__((vector_size(16)));

  // Sized for sixteen registers, one of them for the product of an unfused multiply-add.
  static constexpr int kTile = 48;
  static constexpr int kScoreTokens = 2;
  static constexpr int kScoreVectors = 4;
  static constexpr int kValueRows = 2;
  static constexpr int kValueVectors = 4;

  template <class Vector>
  LKV_SHARED static Vector multiply_add(Vector a, Vector b, Vector sum) {
    return a * b + sum;
  }
};

}  // namespace

constinit const Routines kPortableRoutines = float_routines<Portable>("cpu_portable", "cpu_portable_exact");

}  // namespace lkv::cpu
