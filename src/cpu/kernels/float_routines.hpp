// Builds a set's table of routines.
#pragma once

#include "cpu/kernels/float_kernel.hpp"
#include "cpu/kernels/index_loop.hpp"
#include "cpu/kernels/row_writer.hpp"

namespace lkv::cpu {

template <class Isa>
constexpr Routines float_routines(const char* name, const char* exact_name) noexcept {
  using Writer = RowWriter<Isa>;
  return {TileLoop<Isa, FloatKernel<Isa, float>>::entry(name),
          TileLoop<Isa, FloatKernel<Isa, double>>::entry(exact_name),
          IndexLoop<Isa, FloatKernel<Isa, float>>::entry(),
          {read_row<Isa>, Writer::read_as, Writer::write, Writer::largest_finite, Writer::add_scaled,
           Writer::store_scaled}};
}

}  // namespace lkv::cpu
