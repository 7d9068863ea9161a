// Quantizes two requests to MXFP4, back to back, and attends them with a workspace of its own.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <latentkv/latentkv.hpp>
#include <vector>

namespace {

constexpr int64_t kBatch = 2;
constexpr int64_t kTokens = 300;
constexpr int64_t kHeads = 16;
constexpr int64_t kLatent = 512;
constexpr int64_t kRow = kLatent + 64;

bool run() {
  using latentkv::tensor;
  const std::vector<int32_t> kv_indptr{0, 100, kTokens};
  std::vector<float> kv(kTokens * kRow, 1.5F);
  std::fill(kv.begin() + kv_indptr[1] * kRow, kv.end(), -3.0F);

  std::vector<uint8_t> pairs(kTokens * kRow / 2);
  std::vector<uint8_t> scales(kTokens * kRow / 32);
  const latentkv::Cache cache({.data = tensor(pairs.data(), LKV_FLOAT4_E2M1X2, {kTokens, kRow / 2}),
                               .scale = tensor(scales.data(), LKV_FLOAT8_E8M0, {kTokens, kRow / 32})});
  latentkv::append(cache, {.kv = tensor(kv.data(), LKV_FLOAT32, {kTokens, kRow})});

  const std::vector<float> q(kBatch * kHeads * kRow, 0.01F);
  std::vector<float> out(kBatch * kHeads * kLatent);
  const lkv_decode_args call{.q = tensor(q.data(), LKV_FLOAT32, {kBatch, kHeads, kRow}),
                             .out = tensor(out.data(), LKV_FLOAT32, {kBatch, kHeads, kLatent}),
                             .kv_indptr = tensor(kv_indptr.data(), LKV_INT32, {kBatch + 1}),
                             .sm_scale = 0.1352F};
  latentkv::Workspace workspace(latentkv::workspace_size(cache, call), latentkv::kCpu);
  latentkv::decode(cache, call, workspace);

  // A request's rows are all alike, so its output is that row.
  std::cout << latentkv::explain(cache, call).kernel << ": " << out.front() << " and " << out.back() << '\n';
  return std::abs(out.front() - 1.5F) < 1e-3F && std::abs(out.back() + 3.0F) < 1e-3F;
}

}  // namespace

int main() {
  try {
    return run() ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
