#include "bench/profile.h"

#include <algorithm>
#include <cmath>

namespace halfweight {
namespace {

/// The embedding counts as part of the first layer's norm.
bool in_layer(const PlannedMatrix& matrix) { return matrix.in_block || matrix.is_table(); }

std::string_view phase_name(Phase phase, const PlannedMatrix& matrix) {
  if (phase == Phase::kSampling) return "sampling";
  if (phase == Phase::kAttention) return "attention";
  return phase == Phase::kNorm && in_layer(matrix) ? "norm" : label_of(matrix.role);
}

/// The share of a matrix that one token is multiplied by.
double chosen_share(const Plan& plan, const PlannedMatrix& matrix) {
  if (!matrix.holds_experts()) return 1;
  const auto mixture =
      std::ranges::find_if(plan.blocks, [](const Block& block) { return block.mlp.router.has_value(); });
  return static_cast<double>(mixture->mlp.router.value_or(Router{}).chosen) / matrix.experts;
}

/// The share of a matrix that at least one of the tokens is multiplied by.
double read_share(const Plan& plan, const PlannedMatrix& matrix, int tokens) {
  return matrix.holds_experts() ? 1 - std::pow(1 - chosen_share(plan, matrix), tokens) : 1;
}

double gemm_operations(const Plan& plan, const PlannedMatrix& matrix, const StepWork& work) {
  if (matrix.is_table()) return 0;
  const int tokens = matrix.role == MatrixRole::kHead ? work.samples : work.tokens;
  return 2 * static_cast<double>(matrix.weights()) * tokens * chosen_share(plan, matrix);
}

/// Each channel of each head takes part in a score and in a weighted sum.
double attention_operations(const Plan& plan, const StepWork& work) {
  return 4 * work.attended_pairs * plan.heads * plan.head_dim;
}

}  // namespace

void StepWork::add_attention(const Plan& plan, const EngineInfo& info, double position, int count) {
  const double layer_token_bytes =
      static_cast<double>(info.kv_bytes_per_token) / static_cast<double>(plan.blocks.size());
  const double end = position + count;
  for (const Block& block : plan.blocks) {
    const double window = block.attention.window > 0 ? block.attention.window : end;
    // The pairs of a query and a key among the first n tokens.
    const auto pairs = [&](double n) { return std::min(n, window) * (n - ((std::min(n, window) - 1) / 2)); };
    attended_pairs += pairs(end) - pairs(position);
    cache_bytes += std::min(end, window + count - 1) * layer_token_bytes;
  }
}

WeightReads count_weight_reads(const Plan& plan, const Footprint& footprint, int tokens) {
  WeightReads reads{.packed = static_cast<double>(footprint.step_weight_bytes)};
  for (MatrixId id = 0; id < plan.matrices.size(); ++id) {
    const PlannedMatrix& matrix = plan.matrices[id];
    if (matrix.is_table()) continue;
    const double share = read_share(plan, matrix, tokens);
    reads.packed -= (1 - share) * static_cast<double>(footprint.matrix_bytes[id]);
    reads.dense += share * static_cast<double>(matrix.weights() * sizeof(Half));
  }
  return reads;
}

double count_operations(const Plan& plan, const StepWork& work) {
  double operations = attention_operations(plan, work);
  for (const PlannedMatrix& matrix : plan.matrices) operations += gemm_operations(plan, matrix, work);
  return operations;
}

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
                                                      const StepWork& work) {
  std::vector<DecodeReport::PhaseTime> phases;
  const auto count = static_cast<double>(steps.size());
  const auto layers = static_cast<double>(plan.blocks.size());
  for (const std::vector<PhaseMark>& marks : steps) {
    for (std::size_t i = 0; i + 1 < marks.size(); ++i) {
      const PlannedMatrix& matrix = plan.matrices[marks[i].matrix];
      const std::string name(phase_name(marks[i].phase, matrix));
      double bytes = marks[i].phase == Phase::kAttention ? work.cache_bytes / layers : 0;
      if (marks[i].phase == Phase::kGemm)
        bytes = static_cast<double>(work.matrix_bytes[marks[i].matrix]) * read_share(plan, matrix, work.tokens);
      auto phase = std::ranges::find(phases, name, &DecodeReport::PhaseTime::name);
      if (phase == phases.end()) phase = phases.insert(phase, {.name = name});
      phase->microseconds += 1e-3 * static_cast<double>(marks[i + 1].nanoseconds - marks[i].nanoseconds) / count;
      phase->floor_microseconds += 1e6 * bytes / work.bytes_per_second / count;
      if (marks[i].phase == Phase::kGemm) phase->operations += gemm_operations(plan, matrix, work) / count;
      if (marks[i].phase == Phase::kAttention) phase->operations += attention_operations(plan, work) / layers / count;
      if (!in_layer(matrix)) continue;
      phase->layer_microseconds = phase->microseconds / layers;
      phase->layer_floor_microseconds = phase->floor_microseconds / layers;
    }
  }
  return phases;
}

}  // namespace halfweight
