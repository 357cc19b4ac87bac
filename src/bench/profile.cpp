#include "bench/profile.h"

#include <algorithm>

namespace halfweight {
namespace {

/// The embedding counts as part of the first layer's norm.
bool in_layer(const PlannedMatrix& matrix) { return matrix.in_block || matrix.is_table(); }

std::string_view phase_name(Phase phase, const PlannedMatrix& matrix) {
  if (phase == Phase::kSampling) return "sampling";
  if (phase == Phase::kAttention) return "attention";
  return phase == Phase::kNorm && in_layer(matrix) ? "norm" : label_of(matrix.role);
}

}  // namespace

std::string_view label_of(MatrixRole role) {
  switch (role) {
    case MatrixRole::kQkv:
      return "qkv";
    case MatrixRole::kAttentionOut:
      return "attention output";
    case MatrixRole::kRouter:
      return "router";
    case MatrixRole::kGateUp:
    case MatrixRole::kExpertsGateUp:
      return "gate and up";
    case MatrixRole::kUp:
      return "up";
    case MatrixRole::kDown:
    case MatrixRole::kExpertsDown:
      return "down";
    case MatrixRole::kHead:
      return "head";
    case MatrixRole::kProjectIn:
    case MatrixRole::kProjectOut:
      return "projection";
    case MatrixRole::kEmbedding:
    case MatrixRole::kPositions:
      break;
  }
  return "embedding";
}

std::vector<DecodeReport::PhaseTime> summarize_phases(std::span<const std::vector<PhaseMark>> steps, const Plan& plan,
                                                      const StepReads& reads) {
  std::vector<DecodeReport::PhaseTime> phases;
  const auto count = static_cast<double>(steps.size());
  const auto layers = static_cast<double>(plan.blocks.size());
  for (const std::vector<PhaseMark>& marks : steps) {
    for (std::size_t i = 0; i + 1 < marks.size(); ++i) {
      const PlannedMatrix& matrix = plan.matrices[marks[i].matrix];
      const std::string name(phase_name(marks[i].phase, matrix));
      double bytes = marks[i].phase == Phase::kAttention ? reads.cache_bytes / layers : 0;
      if (marks[i].phase == Phase::kGemm) bytes = static_cast<double>(reads.matrix_bytes[marks[i].matrix]);
      auto phase = std::ranges::find(phases, name, &DecodeReport::PhaseTime::name);
      if (phase == phases.end()) phase = phases.insert(phase, {.name = name});
      phase->microseconds += 1e-3 * static_cast<double>(marks[i + 1].nanoseconds - marks[i].nanoseconds) / count;
      phase->floor_microseconds += 1e6 * bytes / reads.bytes_per_second / count;
      if (!in_layer(matrix)) continue;
      phase->layer_microseconds = phase->microseconds / layers;
      phase->layer_floor_microseconds = phase->floor_microseconds / layers;
    }
  }
  return phases;
}

}  // namespace halfweight
