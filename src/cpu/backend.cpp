#include "core/backend.hpp"

#include <cstring>
#include <new>

#include "core/error.hpp"
#include "cpu/operations.hpp"

namespace lkv::cpu {
namespace {

constexpr std::align_val_t kAlignment{256};

const RowRoutines& row_routines() { return chosen_set().routines->rows; }

std::string json_names(bool only_present) {
  std::string names;
  for (const InstructionSet& set : instruction_sets()) {
    if (set.present || !only_present) names += text(names.empty() ? "" : ", ", '"', set.name, '"');
  }
  return text('[', names, ']');
}

class CpuBackend final : public Backend {
 public:
  [[nodiscard]] std::string describe() const override {
    return text(R"({"isa": ")", chosen_set().name, R"(", "available": )", json_names(true), R"(, "built": )",
                json_names(false), R"(, "threads": )", threads(), '}');
  }

  [[nodiscard]] KernelChoice explain(const DecodeJob& job, Queue /*queue*/) const override {
    KernelChoice choice = explain_kernel(chosen_set(), job.problem);
    if (job.extra) choice.reason += text("; the extra cache takes ", choose_kernel(chosen_set(), *job.extra).name);
    return choice;
  }

  // Scratch memory belongs to the calling thread, so that no workspace has to know the thread count.
  [[nodiscard]] size_t workspace_size(const DecodeJob& /*job*/, Queue /*queue*/) const override { return 0; }
  [[nodiscard]] size_t workspace_size(const IndexJob& /*job*/, Queue /*queue*/) const override { return 0; }
  void init_workspace(Workspace /*workspace*/, Queue /*queue*/) const override {}
  void prepare_workspace(Workspace /*workspace*/, Queue /*queue*/) const override {}

  void decode(const DecodeJob& job, Workspace /*workspace*/, Queue /*queue*/) const override {
    cpu::decode(job, chosen_set());
  }
  void index(const IndexJob& job, Workspace /*workspace*/, Queue /*queue*/) const override {
    cpu::index(job, *chosen_set().indexer);
  }
  void append(const AppendJob& job, Queue /*queue*/) const override { cpu::append(job, row_routines()); }
  void fp8_scale(const SourceRows& rows, Codec codec, float* scale, Queue /*queue*/) const override {
    *scale = cpu::fp8_scale(rows, codec, row_routines());
  }
  void dequantize(const DequantizeJob& job, Queue /*queue*/) const override { cpu::dequantize(job, row_routines()); }
  void gather(const GatherJob& job, Queue /*queue*/) const override { cpu::gather(job, row_routines()); }
  void merge(const MergeJob& job, Queue /*queue*/) const override { cpu::merge(job, row_routines()); }

  [[nodiscard]] void* allocate(size_t bytes, int32_t /*device*/) const override {
    // Rounding a larger size up to the alignment could wrap around.
    void* memory = bytes <= PTRDIFF_MAX ? ::operator new(bytes, kAlignment, std::nothrow) : nullptr;
    if (memory == nullptr) fail(LKV_ERROR_DEVICE, "could not allocate ", bytes, " bytes on the CPU");
    return memory;
  }
  void free(void* memory, int32_t /*device*/) const override { ::operator delete(memory, kAlignment); }
  void synchronize(Queue /*queue*/) const override {}
  void read(void* host, const void* memory, size_t bytes, Queue /*queue*/) const override {
    if (bytes > 0) std::memcpy(host, memory, bytes);
  }
};

}  // namespace

const Backend& backend() {
  static const CpuBackend instance;
  return instance;
}

}  // namespace lkv::cpu
