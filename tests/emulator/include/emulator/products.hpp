// The emulated tensor cores.
#pragma once

#include "cuda/ptx/operands.cuh"
#include "emulator/machine.hpp"

namespace lkv::emulator {

// What all lanes of a wgmma agree on.
struct ProductForm {
  int columns = 0;
  ptx::Element type{};  // of A. B has the same, or e4m3 where that is an 8-bit type
  ptx::Major a_major{};
  ptx::Major b_major{};
  bool a_in_shared = false;
  bool add = false;
  uint64_t a_descriptor = 0;
  uint64_t b_descriptor = 0;

  bool operator==(const ProductForm&) const = default;
};

// A wgmma takes A's registers at once, but touches shared memory and its sums only when it is waited for.
void wgmma_start(const ProductForm& form, void* sums, const uint32_t* a, Site at);
void wgmma_commit(Site at);
void wgmma_wait(size_t pending, Site at);

void mma(ptx::Element type, float* sums, const uint32_t* a, const uint32_t* b, Site at);

}  // namespace lkv::emulator
