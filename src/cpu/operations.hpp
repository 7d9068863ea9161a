// The CPU back end's operations. The core has checked their arguments, index values included.
#pragma once

#include <span>

#include "core/jobs.hpp"
#include "core/problem.hpp"
#include "cpu/dispatch.hpp"

namespace lkv::cpu {

void decode(const DecodeJob& job, const InstructionSet& set);
void index(const IndexJob& job, const IndexKernel& kernel);
void append(const AppendJob& job, const RowRoutines& routines);
float fp8_scale(const SourceRows& rows, Codec codec, const RowRoutines& routines);
void dequantize(const DequantizeJob& job, const RowRoutines& routines);
void gather(const GatherJob& job, const RowRoutines& routines);
void merge(const MergeJob& job, const RowRoutines& routines);

// Writes the positions of the `topk` best scores, in order, and returns how many there are. A tie goes to the earlier.
int32_t top_k(std::span<const float> scores, int32_t topk, int32_t* positions);

}  // namespace lkv::cpu
