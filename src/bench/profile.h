#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "backend/profiling.h"
#include "halfweight/bench.h"

namespace halfweight {

/// A matrix's job, as the reports name it.
std::string_view label_of(MatrixRole role);

/// What one step reads and computes, and how fast a plain read is.
struct StepWork {
  std::span<const std::int64_t> matrix_bytes;
  /// The bytes of the KV cache that the step reads, over all layers.
  double cache_bytes = 0;
  double bytes_per_second = 0;
  int tokens = 0;
  int samples = 0;
  /// How often a token attends to a token, over all layers.
  double attended_pairs = 0;

  /// Adds a request whose `count` tokens follow `position` cached ones. Each layer sees as many as its window allows.
  void add_attention(const Plan& plan, const EngineInfo& info, double position, int count);
};

/// The bytes of weights that a step reads. Tokens are taken to choose their experts at random.
struct WeightReads {
  double packed = 0;
  /// If the matrices were dense and of 16 bits.
  double dense = 0;
};
WeightReads count_weight_reads(const Plan& plan, const Footprint& footprint, int tokens);

/// Counts the additions and multiplications of a step's GEMMs and attention.
double count_operations(const Plan& plan, const StepWork& work);

/// Returns the mean time in a step of each kind of phase, in the order in which the kinds first run.
std::vector<DecodeReport::PhaseTime> summarize_phases(std::span<const std::vector<PhaseMark>> steps, const Plan& plan,
                                                      const StepWork& work);

}  // namespace halfweight
