#pragma once

#include "backend/gpu/exec/fuse.h"
#include "backend/gpu/exec/lower.h"
#include "backend/gpu/exec/step_layout.h"

namespace halfweight::gpu {

/// Runs a plan on one GPU. It owns the weights, the activations and the cache, and allocates no device memory while it
/// runs, so that a step can be captured as a graph.
class Executor {
 public:
  /// All its work goes to `stream`. No step's shape may exceed `largest`.
  Executor(Plan plan, Weights weights, const StepShape& largest, const Tuning& tuning, Stream stream);

  [[nodiscard]] const Plan& plan() const { return plan_; }
  [[nodiscard]] Footprint footprint() const;
  [[nodiscard]] bool misses_blas() const { return runner_.planner().misses_blas(); }
  void allocate_cache(int pages);

  /// Lowers the plan, fuses what it can, and queues the launches. Returns whether one is the persistent kernel.
  bool enqueue(const Pass& pass) const;  // NOLINT(modernize-use-nodiscard): most callers only want the launches.

  /// [token][pitch]: the input and the output of a block's plan.
  [[nodiscard]] float* residual() const { return residual_.data(); }
  /// [sample][pitch].
  [[nodiscard]] const float* logits() const { return logits_.data(); }
  /// On the device: how many heads decode attention has recomputed so far.
  [[nodiscard]] const unsigned long long* fallbacks() const { return fallbacks_.data(); }

 private:
  void launch(const Launch& launch) const;
  void launch(const PersistentLaunch& launch) const;
  void run(const Gemm& gemm) const { runner_.launch(gemm, stream_); }
  void run(const GatherLaunch& gather) const { launch_gather(gather.args, gather.rows, stream_); }
  void run(const NormLaunch& norm) const { launch_norm(norm.args, norm.tokens, stream_); }
  void run(const AttentionLaunch& attention) const { launch_attention(attention.args, attention.step, stream_); }
  void run(const SumLaunch& sum) const { launch_sum(sum.partials, sum.tokens, sum.out, stream_); }
  void run(TapLaunch shown) const { shown.input.stream = stream_.handle, shown.tap->add(shown.input); }

  Stream stream_;
  Plan plan_;
  CacheLayout cache_layout_;
  bool unified_softmax_;
  Weights weights_;
  GemmRunner runner_;
  DeviceBuffer<float> residual_;
  /// The inputs of the GEMMs that read the residual, and of those that add to it.
  DeviceBuffer<Half> normed_;
  DeviceBuffer<Half> intermediate_;
  DeviceBuffer<Half> queries_;
  DeviceBuffer<float> attention_mailboxes_;
  DeviceBuffer<unsigned long long> fallbacks_{1};
  DeviceBuffer<float> logits_;
  /// See `kArenaBytes`. It is empty if no step is persistent.
  DeviceBuffer<std::byte> arena_;
  DeviceBuffer<Half> cache_;
  int cache_pages_ = 0;
};

/// The most tokens that any layer sees, or 0 if one sees them all.
int widest_window(const Plan& plan);

inline persistent::ModelKernel kernel_for(const Plan& plan) { return {head_shape(plan), plan.dtype, plan.hidden_size}; }

}  // namespace halfweight::gpu
