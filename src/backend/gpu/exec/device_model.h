#pragma once

#include "backend/backend.h"
#include "backend/cache_groups.h"
#include "backend/gpu/exec/step_layout.h"
#include "backend/gpu/exec/weights.h"

namespace halfweight::gpu {

/// A plan on one GPU, with all that outlasts a step: its weights and its KV cache.
class DeviceModel : Immovable {
 public:
  DeviceModel(const Plan& plan, const TensorSource& tensors, const BackendOptions& options, const Progress& progress,
              Stream stream)
      : plan_(plan),
        weights_(load_weights(plan, tensors, progress, stream)),
        groups_(cache_groups(plan, options.frees_windows)) {}

  [[nodiscard]] const Plan& plan() const { return plan_; }
  [[nodiscard]] const Weights& weights() const { return weights_; }
  [[nodiscard]] Footprint footprint() const;

  void allocate_cache(int pages);
  [[nodiscard]] const CacheGroups& groups() const { return groups_; }
  /// [layer of a group][page].
  [[nodiscard]] std::byte* cache() const { return cache_.data(); }
  [[nodiscard]] int cache_pages() const { return cache_pages_; }
  /// See `ProfilingBackend::repeat_pages`.
  void repeat_pages(int pages, Stream stream);

 private:
  Plan plan_;
  Weights weights_;
  CacheGroups groups_;
  DeviceBuffer<std::byte> cache_;
  int cache_pages_ = 0;
};

StepLayout::Layers attention_layers(const Plan& plan, const BackendOptions& options);

}  // namespace halfweight::gpu
