// The CPU back end's operations. The core has checked their arguments, index values included.
#pragma once

#include "core/jobs.hpp"
#include "core/problem.hpp"
#include "cpu/dispatch.hpp"

namespace lkv::cpu {

void decode(const Problem& problem, const InstructionSet& set);
void append(const AppendJob& job, const RowRoutines& routines);
float fp8_scale(const SourceRows& rows, Codec codec, const RowRoutines& routines);
void dequantize(const DequantizeJob& job, const RowRoutines& routines);
void merge(const MergeJob& job, const RowRoutines& routines);

}  // namespace lkv::cpu
