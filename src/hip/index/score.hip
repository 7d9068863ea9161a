// The indexer's scores. A wave widens 64 keys in its registers, and multiplies them by every head of several query
// tokens. It uses no LDS, and waits for no other wave.
#include "gpu/index/key_lookup.cuh"
#include "gpu/index/results.cuh"
#include "hip/dequant/codes.cuh"
#include "hip/index/arguments.hpp"
#include "hip/isa/matrix.cuh"

namespace lkv::hip {
namespace {

constexpr int kKeyTiles = Wave::kLanes / kMfmaSide;
constexpr int kUnitKeys = Wave::kLanes;
constexpr int kUnitTokens = 16;

// A lane has 32 neighbouring columns of one key, or of one head.
constexpr int kLanePackets = 4;
constexpr int kLaneColumns = 8 * kLanePackets;

template <class Stored>
__device__ __forceinline__ void read_columns(const uint8_t* row, const uint8_t* scale,
                                             Packet (&packets)[kLanePackets]) {
  Stored codes;
  codes.load(row + mfma_group() * Stored::kBytes, scale);
  NanMarks nans;
  codes.widen(packets, nans);
  nans.apply(packets[0]);
}

// 16 heads of a query token, as the left operand. A lane has the weights of the heads whose products it will hold.
struct HeadTile {
  Packet columns[kLanePackets];
  Floats4 weights;

  __device__ HeadTile(const IndexJob& job, int request, int token, int first_head) {
    const Problem& problem = job.problem;
    const int head = first_head + mfma_index();
    const uint8_t* row = head < problem.heads ? problem.q_latent.row(request, token, head) : kZeros;
    if (problem.q_type == Scalar::kE4m3) {
      read_columns<Codes<Segment(Codec::kE4m3), kLanePackets>>(row, nullptr, columns);
    } else {
      read_columns<Codes<Segment(Codec::kBf16), kLanePackets>>(row, nullptr, columns);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int weighed = first_head + 4 * mfma_group() + i;
      weights[i] = load_global<float>(weighed < problem.heads ? job.weights.row(request, token, weighed) : kZeros);
    }
  }
};

template <Format Id>
class Keys {
 public:
  __device__ Keys(const IndexArguments& arguments, const Job& job, int first) {
    const CacheView& cache = arguments.job.problem.cache;
    gpu::KeyLookup lookups[kKeyTiles];
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      lookups[tile] = {arguments, job, first + tile * kMfmaSide + mfma_index()};
    }
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      const auto page = static_cast<int64_t>(lookups[tile].page());
      const bool good = lookups[tile].page() < arguments.page_limit;
      const uint8_t* scales = good ? cache.scales.row(page, lookups[tile].offset()) : kZeros;
      read_columns<Codes<kSegment, kLanePackets, kBlocks>>(
          good ? cache.latent.row(page, lookups[tile].offset()) : kZeros,
          scales + kBlocks.index_of(mfma_group() * kLaneColumns), columns_[tile]);
      factors_[tile] =
          kSegment.scale == ScaleKind::kFloatBlocks ? load_global<float>(scales) * unit_of(kSegment.codec) : 1;
    }
  }

  // Lane i gets the score of key i.
  [[nodiscard]] __device__ float score(const IndexJob& job, int request, int token) const {
    float sums[kKeyTiles] = {};
    LKV_KEEP_ROLLED
    for (int head = 0; head < job.problem.heads; head += kMfmaSide) add(HeadTile(job, request, token, head), sums);
    float own = 0;
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      const float total = gpu::sum_over_lanes<Wave>(sums[tile], kMfmaSide, Wave::kLanes);
      if (tile == mfma_group()) own = total;
    }
    return own;
  }

 private:
  static constexpr Segment kSegment = format_row(Id).latent;
  static constexpr BlockScales kBlocks = format_row(Id).blocks;
  static_assert(format_row(Id).fixed.latent == kLaneColumns * Wave::kLanes / kMfmaSide);

  __device__ void add(const HeadTile& heads, float (&sums)[kKeyTiles]) const {
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      Floats4 products = {};
#pragma unroll
      for (int i = 0; i < kLanePackets; ++i)
        products = mfma<Codec::kBf16>(heads.columns[i], columns_[tile][i], products);
      products *= factors_[tile];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[tile] = fmaf(products[i] < 0 ? 0 : products[i], heads.weights[i], sums[tile]);  // NaN stays
      }
    }
  }

  Packet columns_[kKeyTiles][kLanePackets];
  float factors_[kKeyTiles];
};

// A request's part in a launch, in units of kUnitKeys keys by kUnitTokens query tokens. With a bad length it has none.
struct RequestWork {
  Job job;
  TokenRange tokens;  // counted within the request

  __device__ RequestWork(const IndexArguments& arguments, int request)
      : job(gpu::job_of(arguments.job.problem, request)), tokens(gpu::launched_tokens(arguments, job)) {}

  [[nodiscard]] __device__ int key_units() const { return ceil_div(job.length, kUnitKeys); }
  [[nodiscard]] __device__ int64_t units() const {
    return int64_t{key_units()} * ceil_div(tokens.end - tokens.begin, kUnitTokens);
  }
};

template <Format Id>
__device__ __forceinline__ void score_unit(const IndexArguments& arguments, const RequestWork& work, int64_t unit) {
  const Problem& problem = arguments.job.problem;
  const Job& job = work.job;
  const auto token_unit = static_cast<int>(unit < work.key_units() ? 0 : unit / work.key_units());
  const int first_key = static_cast<int>(unit - int64_t{token_unit} * work.key_units()) * kUnitKeys;
  const int begin = work.tokens.begin + token_unit * kUnitTokens;
  const int end = min(begin + kUnitTokens, work.tokens.end);
  if (problem.attended_by(job.request, job.queries, begin, end, job.length).end <= first_key) return;

  const Keys<Id> keys(arguments, job, first_key);
  LKV_KEEP_ROLLED
  for (int i = begin; i < end; ++i) {
    const int token = job.queries.first_token + i;
    const int seen = min(problem.seen_by(job.request, job.queries, i, job.length), arguments.job.most_keys);
    const float score = keys.score(arguments.job, job.request, token);
    gpu::write_score<Wave>(arguments, arguments.row_of(job.request, token), first_key + Wave::lane(), seen, score);
  }
}

// The grid's waves take the units in turn. Each counts them for itself, with a request to a lane.
template <Format Id>
__device__ __forceinline__ void score_keys() {
  const auto& arguments = argument_in_place<IndexArguments>();
  const int batch = arguments.job.problem.batch;
  const int waves = Wave::blocks() * Wave::count();
  int64_t unit = Wave::index() * Wave::blocks() + Wave::block();
  LKV_KEEP_ROLLED
  for (int first = 0; first < batch; first += Wave::kLanes) {
    const int64_t units = first + Wave::lane() < batch ? RequestWork(arguments, first + Wave::lane()).units() : 0;
    const int64_t end = sum_through_lane(units);
    const int64_t total = Wave::shuffle(end, Wave::kLanes - 1);
    LKV_KEEP_ROLLED
    for (; any_lane(unit < total); unit += waves) {
      const int owner = count_lanes(end <= unit);
      score_unit<Id>(arguments, RequestWork(arguments, first + owner), unit - Wave::shuffle(end - units, owner));
    }
    unit -= total;
  }
}

}  // namespace

LKV_KERNEL(kScoreThreads) lkv_score_fp8_index(IndexArguments) { score_keys<Format::kFp8Index>(); }
LKV_KERNEL(kScoreThreads) lkv_score_mxfp4_index(IndexArguments) { score_keys<Format::kMxfp4Index>(); }

}  // namespace lkv::hip
