// The cluster kernel's sizes and shared memory. docs/cluster-kernel.md has its design.
#pragma once

#include "cuda/decode/common.cuh"
#include "cuda/decode/hopper_cluster/cluster.hpp"
#include "cuda/decode/staged_row.cuh"
#include "cuda/dequant/row_reader.cuh"

namespace lkv::cuda::cluster {

// A team has a warp for each slab.
constexpr int kTeamThreads = 32 * kSlabs;
constexpr int kThreads = kTeams * kTeamThreads;
constexpr uint32_t kTeamBarrier = 1;  // team t uses kTeamBarrier + t

constexpr int kTokenGroups = kStepTokens / kGroup;

constexpr int kStripPackets = kSlabColumns / kPacketColumns;
constexpr int kStages = 2;  // of a team. Issuing the copies of more would hold up its first step

// The stride from `bytes` on at which the rows that a warp loads together start in different banks. 16-bit rows would
// have to be shifted by half a sector, for which cp.async reads half as much again from L2.
constexpr int padded(int bytes, int bits) {
  const int slab_bytes = kSlabColumns * bits / 8;
  return bytes == 0 || bits == 16 || bytes / slab_bytes % 2 != 0 ? bytes : bytes + slab_bytes;
}

// A step's rows in shared memory: a float for each token that is added to its scores, a byte for its shift, and then
// the rows' three parts.
template <Format Id>
struct StageLayout {
  using Reader = RowReader<Id, StagedRow>;
  static constexpr Widths kWidths{512, Reader::kSlabs > kLatentSlabs ? kSlabColumns : 0};
  static constexpr int kTailColumns = format_row(Id).value_tail;
  static constexpr int kLatentBytes = format_row(Id).latent.code_bytes(kWidths.latent - kTailColumns);
  static constexpr int kRopeBytes = format_row(Id).rope.code_bytes(kWidths.rope + kTailColumns);
  static constexpr int kScaleBytes = format_row(Id).scale_bytes(kWidths);
  static constexpr int kLatentScaleBytes = format_row(Id).scale_bytes({kWidths.latent, 0});
  // Such a row of scales may start anywhere in a word, and lies in the stage as far from the start of its place.
  static constexpr bool kShiftsScales = kScaleBytes % 4 != 0;

  static constexpr int kLatentStride = padded(kLatentBytes, format_row(Id).latent.bits());
  static constexpr int kRopeStride = padded(kRopeBytes, format_row(Id).rope.bits());
  static constexpr int kScaleStride = ceil_div(kScaleBytes + 3 * kShiftsScales, 4) * 4;

  static constexpr int kShifts = kStepTokens * sizeof(float);
  static constexpr int kLatent = ceil_div(kShifts + kStepTokens, 128) * 128;
  static constexpr int kRope = kLatent + kStepTokens * kLatentStride;
  static constexpr int kScales = kRope + kStepTokens * kRopeStride;
  static constexpr int kBytes = ceil_div(kScales + kStepTokens * kScaleStride, 128) * 128;

  __device__ static StagedRow row(uint32_t stage, int token) {
    return {stage + kLatent + token * kLatentStride, stage + kRope + token * kRopeStride,
            stage + kScales + token * kScaleStride};
  }
};

// The softmax of one query row over a team's steps. `sum` adds 2^(score - row_max).
struct alignas(8) TeamTotal {
  float row_max;
  float sum;
};

template <int Rows>
struct TeamExchange {
  // Four sums of a score fragment for each quad and half of a step, padded against bank conflicts.
  struct RowPair {
    float4 sums[2][kGroup];
    float4 padding[2];
  };
  union {
    uint4 latent_query[Rows][kSlabs * kStripPackets + 1];  // at the start, in the first team's: lifted octets
    RowPair scores[kSlabs + 1][Rows / 2];                  // each slab's share, and then the rope part's
    float4 outputs[Rows / kGroup][2][kTeamThreads];        // at the end: the rows that the other team finishes
  };
  alignas(16) uint16_t weights[Rows][kStepTokens];  // in the order of the output product's operand
  alignas(8) float rescales[Rows];
  TeamTotal totals[Rows];
};

// What the warps need to know of a query row.
struct alignas(16) RowFacts {
  uint8_t* out;  // null past the job's rows
  float* lse;    // null too where it is not wanted
};

template <int Rows>
struct Queries {
  uint4 rope[Rows][kStripPackets + 1];  // lifted octets
  RowFacts rows[Rows];
  float sinks[Rows];
  int32_t seen[Rows];  // how many of the job's tokens each may attend to
  float score_scale;   // in base 2
  float output_scale;
  int32_t job_rows;
  bool has_padding;
};

// Each block's partial result for the strips that this block merges.
template <int Rows>
struct Inbox {
  static constexpr int kStrips = Rows * kSlabs + kMaxBlocks - 1;
  static constexpr int kStripBytes = kStripPackets * sizeof(uint4) + sizeof(uint2);

  uint4 packets[kStrips][kStripPackets];
  uint2 exponent_and_log_sum[kStrips];
  uint64_t filled;
};

template <Format First, Format Second, int Rows>
struct Traits {
  using FirstLayout = StageLayout<First>;
  using SecondLayout = StageLayout<Second>;
  static constexpr int kRows = Rows;
  static constexpr int kRowGroups = Rows / kGroup;
  static constexpr int kCaches = caches_of(format_row(First));
  static constexpr bool kMayHaveRope = FirstLayout::kWidths.rope > 0;

  static constexpr int kStageBytes = max(FirstLayout::kBytes, SecondLayout::kBytes);

  struct Shared {
    TeamExchange<Rows> teams[kTeams];
    Queries<Rows> queries;
    Inbox<Rows> inbox;
    uint64_t handed_over;  // both teams have written their totals and outputs
    alignas(128) uint8_t stages[kTeams][kStages][kStageBytes];
  };
  static_assert(sizeof(Shared) <= 227 * 1024, "a block on Hopper can have 227 KB of shared memory");

  // Calls use(the source's layout).
  template <class Use>
  __device__ static void with_layout(const Source& source, Use use) {
    if constexpr (First != Second) {
      if (source.format == Second) return use(SecondLayout{});
    }
    use(FirstLayout{});
  }
};

// A warp's place in its cluster.
struct Place {
  int rank = static_cast<int>(blockIdx.x);
  uint32_t warp = static_cast<uint32_t>(warp_index()) % (kTeams * kSlabs);
  int team = static_cast<int>(warp / kSlabs);
  int slab = static_cast<int>(warp % kSlabs);

  // The second team has each pair of query rows the other way round. So the row that a team finishes is always the
  // first of its pair, in the same registers.
  [[nodiscard]] __device__ int swapped(int row) const { return row ^ team; }

  // Steps go to all blocks before any has two.
  [[nodiscard]] __device__ int first_step(const Arguments& arguments) const { return team * arguments.blocks + rank; }
  __device__ void sync_team() const { ptx::barrier_sync(kTeamBarrier + team, kTeamThreads); }
};

// The cluster's request and, in a sparse call, its query token.
struct JobPlace {
  int request;
  int token;

  __device__ explicit JobPlace(const Arguments& arguments)
      : request(arguments.by_request_jobs(static_cast<int>(blockIdx.z))),
        token(static_cast<int>(blockIdx.z) - request * arguments.request_jobs) {}

  [[nodiscard]] __device__ const uint8_t* row_in(const JobRows& rows) const {
    return rows.base + uint64_t{static_cast<uint32_t>(request)} * rows.request_stride +
           uint64_t{static_cast<uint32_t>(token)} * rows.token_stride;
  }
};

}  // namespace lkv::cuda::cluster
