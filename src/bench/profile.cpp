#include "bench/profile.h"

#include <algorithm>

#include "model/decoder.h"

namespace halfweight {
namespace {

bool in_layer(const Plan& plan, const PhaseMark& mark) {
  const TensorRole role = role_of(plan, plan.operations[mark.operation]);
  return role == TensorRole::kBlockMatrix || role == TensorRole::kEmbedding;
}

std::string_view phase_name(const Plan& plan, const PhaseMark& mark) {
  if (mark.phase == Phase::kSampling) return "sampling";
  if (mark.phase == Phase::kAttention) return "attention";
  return mark.phase == Phase::kNorm && in_layer(plan, mark) ? "norm" : matrix_name(plan, mark.operation);
}

double bytes_of(const Plan& plan, const PhaseMark& mark, const StepReads& reads) {
  if (mark.phase == Phase::kAttention) return reads.cache_bytes / plan.cache_layers;
  return mark.phase == Phase::kProduct ? static_cast<double>(reads.operation_bytes[mark.operation]) : 0;
}

}  // namespace

std::string_view matrix_name(const Plan& plan, std::size_t operation) {
  const Operation& own = plan.operations[operation];
  const TensorRole role = role_of(plan, own);
  if (role != TensorRole::kBlockMatrix) return role == TensorRole::kHead ? "head" : "projection";
  if (std::holds_alternative<Attend>(own)) return "qkv";
  if (const auto* gate = std::get_if<Gate>(&own)) return gate->activation == Activation::kSwiGlu ? "gate and up" : "up";
  return std::holds_alternative<Attend>(plan.operations[operation - 1]) ? "attention output" : "down";
}

std::vector<DecodeReport::PhaseTime> summarize_phases(std::span<const std::vector<PhaseMark>> steps, const Plan& plan,
                                                      const StepReads& reads) {
  std::vector<DecodeReport::PhaseTime> phases;
  const auto count = static_cast<double>(steps.size());
  for (const std::vector<PhaseMark>& marks : steps) {
    for (std::size_t i = 0; i + 1 < marks.size(); ++i) {
      const std::string name(phase_name(plan, marks[i]));
      auto phase = std::ranges::find(phases, name, &DecodeReport::PhaseTime::name);
      if (phase == phases.end()) phase = phases.insert(phase, {.name = name});
      phase->microseconds += 1e-3 * static_cast<double>(marks[i + 1].nanoseconds - marks[i].nanoseconds) / count;
      phase->floor_microseconds += 1e6 * bytes_of(plan, marks[i], reads) / reads.bytes_per_second / count;
      if (!in_layer(plan, marks[i])) continue;
      phase->layer_microseconds = phase->microseconds / plan.cache_layers;
      phase->layer_floor_microseconds = phase->floor_microseconds / plan.cache_layers;
    }
  }
  return phases;
}

}  // namespace halfweight
