#pragma once

#include <span>
#include <vector>

#include "backend/calibration.h"
#include "backend/gpu/exec/fuse.h"
#include "backend/gpu/exec/timeline.h"
#include "backend/gpu/exec/weights.h"

namespace halfweight::gpu {

/// Whether the matrix's GEMM applies its bias and activation itself. Otherwise the next kernel adds up its partial
/// sums.
inline bool has_epilogue(MatrixRole role) {
  return role == MatrixRole::kGateUp || role == MatrixRole::kUp || role == MatrixRole::kProjectOut;
}

/// Turns a plan into kernel launches. It owns the weights, the activations and the cache, and allocates nothing while
/// it runs, so that a step can be recorded as a graph.
class Executor {
 public:
  /// What one run of the plan works on.
  struct Pass {
    StepShape shape;
    StepTables tables;
    const Token* last_drawn = nullptr;
    /// None, or for each matrix one that is shown its input.
    std::span<Tap* const> taps;
    cudaStream_t stream = nullptr;
    Timeline* timeline = nullptr;
  };

  Executor(Plan plan, Weights weights, const StepShape& largest, const Tuning& tuning);

  [[nodiscard]] const Plan& plan() const { return plan_; }
  [[nodiscard]] Footprint footprint() const;
  void allocate_cache(int pages);

  [[nodiscard]] bool misses_blas() const { return runner_.misses_blas(); }

  /// Returns whether the pass uses the persistent kernel.
  bool enqueue(const Pass& pass) const;  // NOLINT(modernize-use-nodiscard): most callers only want the launches.

  /// [token][pitch]: the input and the output of a block's plan.
  [[nodiscard]] float* residual() const { return residual_.data(); }
  /// [sample][pitch].
  [[nodiscard]] const float* logits() const { return logits_.data(); }
  /// On the device: the heads that decode attention has recomputed so far.
  [[nodiscard]] const unsigned long long* fallbacks() const { return fallbacks_.data(); }

 private:
  class Walk;

  Plan plan_;
  HeadShape heads_;
  bool unified_softmax_;
  Weights weights_;
  GemmRunner runner_;
  DeviceBuffer<float> residual_;
  /// The inputs of the GEMMs that read the residual, and of those that add to it.
  DeviceBuffer<Half> normed_;
  DeviceBuffer<Half> intermediate_;
  DeviceBuffer<Half> queries_;
  DeviceBuffer<float> attention_partials_;
  DeviceBuffer<unsigned long long> fallbacks_{1};
  DeviceBuffer<float> logits_;
  /// Empty if every kernel is launched by itself.
  DeviceBuffer<std::byte> arena_;
  DeviceBuffer<Half> cache_;
  int cache_pages_ = 0;
};

inline HeadShape head_shape(const Plan& plan) {
  return {.heads = plan.heads, .kv_heads = plan.kv_heads, .head_dim = plan.head_dim};
}

/// The most tokens that any layer sees, or 0 if one sees them all.
int widest_window(const Plan& plan);

inline Sequencer::Model model_of(const Plan& plan) {
  return {.heads = head_shape(plan), .dtype = plan.dtype, .hidden_size = plan.hidden_size};
}

}  // namespace halfweight::gpu
