#pragma once

#include "backend/gpu/exec/device_model.h"
#include "backend/gpu/exec/fuse.h"
#include "backend/gpu/exec/lower.h"
#include "backend/gpu/exec/step_layout.h"

namespace halfweight::gpu {

/// Runs a model's steps on one stream. It owns their activations, and allocates no device memory while it runs, so that
/// a step can be captured as a graph.
class Executor {
 public:
  /// The model must outlive it. No step's shape may exceed `largest`.
  Executor(const DeviceModel& model, const StepShape& largest, const Tuning& tuning, Stream stream);

  [[nodiscard]] bool misses_blas() const { return runner_.planner().misses_blas(); }

  /// Lowers the plan, fuses what it can, and queues the launches. Returns whether one is the persistent kernel.
  bool enqueue(const Pass& pass) const;  // NOLINT(modernize-use-nodiscard): most callers only want the launches.

  /// [token][pitch]: the input and the output of a block's plan.
  [[nodiscard]] float* residual() const { return workspace_.residual; }
  /// [sample][pitch].
  [[nodiscard]] const float* logits() const { return workspace_.logits; }
  /// On the device: how many heads decode attention has recomputed so far.
  [[nodiscard]] const unsigned long long* fallbacks() const { return workspace_.fallbacks; }

 private:
  /// The memory lasts as long as the executor.
  template <typename T>
  T* allocate(std::size_t count) {
    return reinterpret_cast<T*>(buffers_.emplace_back(count * sizeof(T)).data());
  }
  void lower(const Pass& pass, const EmitLaunch& emit) const;
  void launch(const Launch& launch) const;
  void launch(const PersistentLaunch& launch) const;
  void run(const Gemm& gemm) const { runner_.launch(gemm, stream_); }
  void run(const Fp8Gemm& gemm) const { fp8_runner_.launch(gemm, stream_); }
  void run(const GatherLaunch& gather) const { launch_gather(gather.args, gather.rows, stream_); }
  void run(const NormLaunch& norm) const {
    if (norm.feeds_fp8) return fp8_runner_.normalize(norm.args, norm.tokens, stream_);
    launch_norm(norm.args, norm.tokens, stream_);
  }
  void run(const AttentionLaunch& attention) const { launch_attention(attention.args, attention.step, stream_); }
  void run(const SumLaunch& sum) const { launch_sum(sum.partials, sum.tokens, sum.out, stream_, sum.cap); }
  void run(const RouteLaunch& route) const { launch_route(route, stream_); }
  void run(const GroupedGemm& gemm) const { launch_grouped(gemm, stream_); }
  void run(const CombineArguments& combine) const { launch_combine(combine, stream_); }
  void run(TapLaunch shown) const { shown.input.stream = stream_.handle, shown.tap->add(shown.input); }

  Stream stream_;
  const DeviceModel& model_;
  GemmRunner runner_;
  Fp8Runner fp8_runner_;
  ExpertMemory experts_;
  std::vector<DeviceBuffer<std::byte>> buffers_;
  DeviceBuffer<float> attention_mailboxes_;
  Workspace workspace_;
  /// See `kArenaBytes`. It is null if no step is persistent.
  std::byte* arena_ = nullptr;
};

inline persistent::ModelKernel kernel_for(const Plan& plan) { return {head_shape(plan), plan.dtype, plan.hidden_size}; }

}  // namespace halfweight::gpu
