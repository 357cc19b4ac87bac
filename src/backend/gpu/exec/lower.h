// Turns a plan into a list of launches. It only computes addresses and sizes, and so needs no GPU.
#pragma once

#include <functional>

#include "backend/cache_groups.h"
#include "backend/gpu/exec/launches.h"
#include "backend/gpu/exec/timeline.h"
#include "backend/gpu/exec/weights.h"

namespace halfweight::gpu {

/// What differs from one step to the next.
struct Pass {
  StepShape shape;
  StepTables tables;
  /// On the device: the token that each slot drew last.
  const Token* last_drawn = nullptr;
  /// For calibration, one for each matrix. Otherwise empty.
  std::span<Tap* const> taps;
  /// Null unless the step is profiled.
  Timeline* timeline = nullptr;
};

/// The device memory that a plan's launches work in. `Executor` owns it.
struct Workspace {
  float* residual = nullptr;
  /// The inputs of the GEMMs that read the residual, and of those that add to it.
  Half* normed = nullptr;
  Half* intermediate = nullptr;
  float* partials = nullptr;
  /// It has the memory of the FP8 GEMMs.
  const Fp8Runner* fp8 = nullptr;
  Half* queries = nullptr;
  float* attention_scratch = nullptr;
  float* attention_mailboxes = nullptr;
  unsigned long long* fallbacks = nullptr;
  float* logits = nullptr;
  ExpertWorkspace experts;
  /// See `DeviceModel`.
  std::byte* cache = nullptr;
  int cache_pages = 0;
  /// One for each block.
  std::span<const CacheGroups::Place> cache_places;
  /// See `Techniques`.
  bool unified_softmax = true;
};

inline HeadShape head_shape(const Plan& plan) { return {plan.heads, plan.kv_heads, plan.head_dim}; }

/// It is the same in all layers.
CacheLayout cache_layout(const Plan& plan);

/// Whether the matrix's GEMM has an epilogue. Otherwise the next kernel adds up its partial sums.
inline bool has_epilogue(MatrixRole role) {
  return role == MatrixRole::kGateUp || role == MatrixRole::kUp || role == MatrixRole::kProjectOut;
}

/// The GEMMs of the plan, for steps up to the `largest`.
std::vector<GemmUse> gemm_uses(const Plan& plan, const Weights& weights, const StepShape& largest);

/// Hands each launch to `emit` as soon as it is known, so that the GPU can start while the rest is lowered.
using EmitLaunch = std::function<void(const Launch&)>;
void lower(const Plan& plan, const Weights& weights, const GemmPlanner& gemms, const Workspace& workspace,
           const Pass& pass, const EmitLaunch& emit);

}  // namespace halfweight::gpu
