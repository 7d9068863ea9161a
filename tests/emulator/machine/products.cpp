// Matrix products. A warp computes its own 16 rows, which are the lanes of the host's vectors.
#include <cmath>
#include <cstring>

#include "core/format/codec.hpp"
#include "state.hpp"

namespace lkv::emulator {
namespace {

using ptx::Element;
using ptx::Major;

constexpr int kRows = 16;
constexpr int kDepthBytes = 32;

using Column = std::array<float, kRows>;
using Packed = std::array<uint8_t, kDepthBytes>;  // a row of A or a column of B
using Unpacked = std::array<float, kDepthBytes>;  // 16-bit values fill half of it
using LeftOperand = std::array<Column, kDepthBytes>;

int depth_of(Element type) { return is_fp8(type) ? kDepthBytes : kDepthBytes / 2; }

Unpacked unpack(const Packed& packed, Element type) {
  Unpacked values;
  if (is_fp8(type)) {
    for (int k = 0; k < kDepthBytes; ++k) {
      values[k] = type == Element::kE4m3 ? from_e4m3(packed[k]) : from_fp16(static_cast<uint16_t>(packed[k] << 8));
    }
    return values;
  }
  const auto codes = bits_as<std::array<uint16_t, kDepthBytes / 2>>(packed);
  for (size_t k = 0; k < codes.size(); ++k) {
    values[k] = type == Element::kF16 ? from_fp16(codes[k]) : from_bf16(codes[k]);
  }
  return values;
}

// The four lanes from `first` hold a row in two registers each: word(lane, half).
template <class Word>
Packed from_registers(int first, Word word) {
  std::array<uint32_t, 8> words;
  for (int i = 0; i < 8; ++i) words[i] = word(first + i % 4, i / 4);
  return bits_as<Packed>(words);
}

Packed from_shared(uint64_t descriptor, Major major, uint32_t index, Site at) {
  const uint32_t start = (descriptor & 0x3fff) * 16;
  const uint32_t leading = ((descriptor >> 16) & 0x3fff) * 16;
  const uint32_t stride = ((descriptor >> 32) & 0x3fff) * 16;
  const auto swizzle = static_cast<ptx::Swizzle>(descriptor >> 62);
  const uint32_t pitch = ptx::row_bytes(swizzle);
  const bool plain = swizzle == ptx::Swizzle::kNone;
  Packed packed;
  const auto read = [&](uint32_t to, uint32_t offset, uint32_t bytes) {
    std::memcpy(&packed[to], shared_at(ptx::swizzled(start + offset, swizzle), bytes, bytes, at), bytes);
  };
  if (major == Major::kK) {
    for (uint32_t half = 0; half < 2; ++half)
      read(16 * half, index / 8 * stride + index % 8 * pitch + half * (plain ? leading : 16), 16);
  } else {
    const uint32_t across = 2 * index / pitch * (plain ? stride : leading) + 2 * index % pitch;
    for (uint32_t k = 0; k < 16; ++k) read(2 * k, across + k / 8 * (plain ? leading : stride) + k % 8 * pitch, 2);
  }
  return packed;
}

template <class Row>
LeftOperand left_operand(Element type, Row row) {
  LeftOperand a;
  for (int m = 0; m < kRows; ++m) {
    const Unpacked values = unpack(row(m), type);
    for (int k = 0; k < depth_of(type); ++k) a[k][m] = values[k];
  }
  return a;
}

// Where the fragments keep the sum of row m and column n.
template <class Sums>
float& sum_at(Sums sums, int m, int n) {
  return static_cast<float*>(sums(m % 8 * 4 + n % 8 / 2))[n / 8 * 4 + m / 8 * 2 + n % 2];
}

Column add_products(Column sums, const LeftOperand& a, const Unpacked& b, int depth) {
  for (int k = 0; k < depth; ++k) {
#pragma GCC unroll 1
    for (int m = 0; m < kRows; ++m) sums[m] += a[k][m] * b[k];
  }
  return sums;
}

// `sums(lane)` is that lane's array of sums, and `column(n)` gives B.
template <class Sums, class RightColumn>
void multiply(const ProductForm& form, Sums sums, const LeftOperand& a, RightColumn column) {
  for (int n = 0; n < form.columns; ++n) {
    const Unpacked b = unpack(column(n), is_fp8(form.type) ? Element::kE4m3 : form.type);
    Column c{};
    for (int m = 0; m < kRows && form.add; ++m) c[m] = sum_at(sums, m, n);
    c = add_products(c, a, b, depth_of(form.type));
    for (int m = 0; m < kRows; ++m) sum_at(sums, m, n) = c[m];
  }
}

void execute(const Product& product) {
  const ProductForm& form = product.form;
  const auto warp = static_cast<uint32_t>(running->warp - running->block->warps.data()) % 4;
  const LeftOperand a = left_operand(form.type, [&](int m) {
    if (form.a_in_shared) return from_shared(form.a_descriptor, form.a_major, kRows * warp + m, product.site);
    return from_registers(m % 8 * 4, [&](int lane, int half) { return product.a[lane][2 * half + m / 8]; });
  });
  multiply(
      form, [&](int lane) { return product.sums[lane]; }, a,
      [&](int n) { return from_shared(form.b_descriptor, form.b_major, n, product.site); });
}

}  // namespace

void wgmma_start(const ProductForm& form, void* sums, const uint32_t* a, Site at) {
  struct Lane {
    const ProductForm* form;
    void* sums;
    const uint32_t* a;
  } mine{&form, sums, a};
  with_whole_warp(mine, at, [](const auto& lanes, Site site) {
    if (capability() != 90) fault(site, "wgmma needs sm_90");
    Warp& warp = *running->warp;
    Product& product = warp.products.emplace_back(Product{*lanes[0]->form, site, {}, {}, warp.commits});
    for (int lane = 0; lane < kLanes; ++lane) {
      if (*lanes[lane]->form != product.form) fault(site, "the lanes of a wgmma give different descriptors");
      product.sums[lane] = lanes[lane]->sums;
      if (lanes[lane]->a != nullptr) std::memcpy(product.a[lane].data(), lanes[lane]->a, sizeof(product.a[lane]));
    }
    warp.product_digest =
        (warp.product_digest + 1) * 0x9e3779b97f4a7c15 + product.form.a_descriptor * 31 + product.form.b_descriptor;
  });
}

void wgmma_commit(Site at) {
  with_whole_warp(at, at, [](const auto& /*lanes*/, Site /*site*/) { ++running->warp->commits; });
}

void wgmma_wait(size_t pending, Site at) {
  with_whole_warp(pending, at, [](const auto& lanes, Site /*site*/) {
    Warp& warp = *running->warp;
    for (; !warp.products.empty() && warp.products[0].group + *lanes[0] < warp.commits; warp.products.pop_front()) {
      execute(warp.products[0]);
    }
  });
}

void mma(Element type, float* sums, const uint32_t* a, const uint32_t* b, Site at) {
  struct Lane {
    Element type;
    void* sums;
    const uint32_t* a;
    const uint32_t* b;
  } mine{type, sums, a, b};
  with_whole_warp(mine, at, [](const auto& lanes, Site /*site*/) {
    const ProductForm form{.columns = 8, .type = lanes[0]->type, .add = true};
    const LeftOperand left = left_operand(form.type, [&](int m) {
      return from_registers(m % 8 * 4, [&](int lane, int half) { return lanes[lane]->a[2 * half + m / 8]; });
    });
    multiply(
        form, [&](int lane) { return lanes[lane]->sums; }, left,
        [&](int n) { return from_registers(4 * n, [&](int lane, int half) { return lanes[lane]->b[half]; }); });
  });
}

}  // namespace lkv::emulator
