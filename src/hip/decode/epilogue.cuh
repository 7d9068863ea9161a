// The end of a work item: the block's teams add up their results through LDS, and write whole packets.
#pragma once

#include "gpu/epilogue.cuh"
#include "hip/decode/value.cuh"

namespace lkv::hip {

// The softmax of a lane's query row over the tokens of all teams.
struct BlockSums {
  float reference = gpu::kNoScore;
  float exact = 0;
  float applied = 0;  // the sum of the weights that the values were multiplied by

  __device__ BlockSums(const SharedStorage& shared, const Role& role) {
    const int row = mfma_index();
    LKV_KEEP_ROLLED
    for (int wave = role.member; wave < kBlockWaves; wave += role.team_waves) {
      reference = fmaxf(reference, shared.row_sums[wave].reference[row]);
    }
    LKV_KEEP_ROLLED
    for (int wave = role.member; wave < kBlockWaves; wave += role.team_waves) {
      const RowSums& sums = shared.row_sums[wave];
      exact += weight_of(sums) * sums.exact[row];
      applied += weight_of(sums) * sums.applied[row];
    }
  }

  [[nodiscard]] __device__ float weight_of(const RowSums& sums) const {
    return Wave::ex2(sums.reference[mfma_index()] - reference);
  }
};

// What a work item's stretch in the first cache leaves for its stretch in the second.
class Carry {
 public:
  __device__ explicit Carry(const DecodeArguments& arguments)
      : layout_(arguments.partial_layout()), slot_(arguments.carries + int64_t{block_index()} * layout_.bytes()) {}

  [[nodiscard]] __device__ uint8_t* slot() const { return slot_; }
  [[nodiscard]] __device__ float log_sum(int row) const {
    return reinterpret_cast<const float*>(slot_ + layout_.log_sums())[row];
  }
  [[nodiscard]] __device__ gpu::StoredPacket packet(int row, int packet) const {
    const int index = row * layout_.row_packets + packet;
    return {reinterpret_cast<const uint4*>(slot_)[index], slot_[layout_.exponents() + index], log_sum(row)};
  }

 private:
  gpu::PartialLayout layout_;
  uint8_t* slot_;
};

// Where a stretch's rows go: to the caller if they finish a whole pass, and otherwise to the workspace.
class Destination {
 public:
  __device__ Destination(const DecodeArguments& arguments, const BlockSchedule& schedule)
      : call_(arguments.call), item_(schedule.item()), layout_(arguments.partial_layout()) {
    if (schedule.carries_out()) {
      slot_ = Carry(arguments).slot();
    } else if (!item_.whole()) {
      slot_ = call_.partials + schedule.partial_slot(call_) * layout_.bytes();
    }
  }

  [[nodiscard]] __device__ gpu::QueryRow query_row(int row) const { return {call_, item_.job, item_.first_row + row}; }

  __device__ void write_log_sum(int row, float log_sum) const {
    if (slot_ == nullptr) return gpu::write_lse(call_.problem, query_row(row), log_sum * gpu::kLn2);
    reinterpret_cast<float*>(slot_ + layout_.log_sums())[row] = log_sum;
  }

  __device__ void write_packet(int row, int packet, const gpu::Columns& values) const {
    if (slot_ != nullptr)
      return gpu::write_partial<Wave>(slot_, layout_, row * layout_.row_packets + packet, values, 1);
    gpu::write_output<Wave>(call_.problem.out_type, query_row(row).in(call_.problem.out), packet, values, 1);
  }

 private:
  const Call& call_;
  const WorkItem& item_;
  gpu::PartialLayout layout_;
  uint8_t* slot_ = nullptr;
};

// A row's softmax over the work item so far, with the normalizer of this stretch's values. The sink comes last.
__device__ __forceinline__ gpu::RowTotal<Wave> total_of(const DecodeArguments& arguments, const BlockSchedule& schedule,
                                                        const BlockSums& sums, int row, int head) {
  if (schedule.carries_out()) return {sums.reference, sums.exact};
  const Problem& problem = arguments.call.problem;
  if (!schedule.carries_in()) return {problem, schedule.item(), head, sums.reference, sums.exact};
  const float carried = Carry(arguments).log_sum(min(row, schedule.item().rows - 1));
  const float reference = fmaxf(sums.reference, carried);
  const float rescale = Wave::ex2(sums.reference - reference);
  gpu::RowTotal<Wave> total(problem, schedule.item(), head, reference,
                            sums.exact * rescale + Wave::ex2(carried - reference));
  total.normalizer *= rescale;
  return total;
}

// Each thread takes one packet of the panel from every member of a team.
template <class T>
__device__ __forceinline__ void write_panel(const DecodeArguments& arguments, const Destination& destination, int panel,
                                            SharedStorage& shared) {
  static_assert(kBlockThreads == kWaveRows * kPanelPackets);
  const uint32_t thread = fresh(thread_index());
  const int wave_row = thread / kPanelPackets;
  const int place = thread % kPanelPackets;
  if (wave_row >= arguments.wave_rows()) return;
  LKV_KEEP_ROLLED
  for (int member = 0, row = wave_row; row < shared.schedule.item().rows; ++member, row += arguments.wave_rows()) {
    Floats4 halves[2] = {};
    LKV_KEEP_ROLLED
    for (int wave = member; wave < kBlockWaves; wave += arguments.team_waves) {
      halves[0] += shared.outputs[wave].at(wave_row, place, 0);
      halves[1] += shared.outputs[wave].at(wave_row, place, 1);
    }
    const int packet = packet_at<T::kRun>(panel * kPanelPackets + place);
    gpu::MergedPacket<Wave> merged;
#pragma unroll
    for (int i = 0; i < kPacketColumns; ++i) merged.values[i] = halves[i / 4][i % 4];
    if (shared.schedule.carries_in()) {
      merged.state.row_max = fmaxf(shared.log_sums[row], gpu::kNoScore);
      merged.add(Carry(arguments).packet(row, packet));
    }
    destination.write_packet(row, packet, merged.values);
  }
}

template <class T>
__device__ __forceinline__ void write_results(const DecodeArguments& arguments, const Role& role,
                                              const Accumulator<T>& accumulator, SharedStorage& shared) {
  const Problem& problem = arguments.call.problem;
  const WorkItem& item = shared.schedule.item();
  accumulator.publish(shared.row_sums[role.wave]);
  sync_block();

  const Destination destination(arguments, shared.schedule);
  const BlockSums sums(shared, role);
  const int row = role.member * arguments.wave_rows() + mfma_index();
  const gpu::RowTotal<Wave> total = total_of(arguments, shared.schedule, sums, row, destination.query_row(row).head);
  const bool is_first_team = role.wave == role.member;
  if (is_first_team && Wave::lane() < arguments.wave_rows() && row < item.rows) {
    destination.write_log_sum(row, total.log_sum);
    shared.log_sums[row] = total.log_sum;
  }
  const float correction = sums.exact == 0 ? 0 : sums.exact * Wave::rcp(sums.applied);
  const float factor =
      sums.weight_of(shared.row_sums[role.wave]) * (total.normalizer * correction * T::tensor_scale(problem.cache));

  LKV_KEEP_ROLLED
  for (int panel = 0; panel < problem.cache.latent_dim / kPanelColumns; ++panel) {
    // Registers have no run-time index.
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      if (i == panel) ValuePanel::store(accumulator.panel(i), factor, shared.outputs[role.wave]);
    }
    sync_block();
    write_panel<T>(arguments, destination, panel, shared);
    sync_block();
  }
}

}  // namespace lkv::hip
