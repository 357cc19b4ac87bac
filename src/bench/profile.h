#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "backend/phases.h"
#include "halfweight/bench.h"
#include "model/plan.h"

namespace halfweight {

/// The job of an operation's matrix, as the reports name it. The operation is no `Embed`.
std::string_view matrix_name(const Plan& plan, std::size_t operation);

/// What one step reads, and how fast a plain read is.
struct StepReads {
  std::span<const std::int64_t> operation_bytes;
  /// Over all layers.
  double cache_bytes = 0;
  double bytes_per_second = 0;
};

/// The mean of the steps for each kind of phase, in the order of their first marks.
std::vector<DecodeReport::PhaseTime> summarize_phases(std::span<const std::vector<PhaseMark>> steps, const Plan& plan,
                                                      const StepReads& reads);

}  // namespace halfweight
