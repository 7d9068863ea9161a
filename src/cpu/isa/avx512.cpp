#include "cpu/isa/avx512.hpp"

#include "cpu/kernels/float_routines.hpp"

namespace lkv::cpu {
namespace {

struct Avx512 : Avx512Base<Avx512> {
  static constexpr int kTile = 96;
  static constexpr int kScoreTokens = 12;
  static constexpr int kScoreVectors = 2;  // of doubles: a group of floats is one
  static constexpr int kValueRows = 8;
  static constexpr int kValueVectors = 2;
};

}  // namespace

constinit const Routines kAvx512Routines = float_routines<Avx512>("cpu_avx512", "cpu_avx512_exact");

}  // namespace lkv::cpu
