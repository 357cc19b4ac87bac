#pragma once

#include <map>
#include <span>

#include "backend/gpu/exec/expander.h"
#include "backend/gpu/kernels/gemm/flat_gemm.h"
#include "backend/gpu/runtime/blas.h"
#include "backend/gpu/tuning/tuning.h"

namespace halfweight::gpu {

/// A matrix that is to be multiplied, with up to `max_tokens` tokens.
struct GemmUse {
  MatrixShape matrix;
  int max_tokens = 0;
  /// Whether all its GEMMs have an epilogue. Fusing that takes less scratch memory and time than leaving partial sums.
  bool has_epilogue = false;
  bool has_column_order = false;
  /// Whether GEMMs of many tokens may round their sums to bfloat16. Logits need them in float32.
  bool may_round_sums = false;
  /// Whether it may be some `Gemm::next`.
  bool may_expand_ahead = false;
};

/// x W^T, for x as [token][pitch]. Unless the epilogue has an output, the result is left as `PartialSums`.
struct Gemm {
  const PackedMatrix* matrix = nullptr;
  const Half* x = nullptr;
  int tokens = 0;
  StreamK schedule;
  Epilogue epilogue;
  /// If this GEMM is expanded: the matrix of the step's next GEMM that is, or null. It is expanded meanwhile.
  const PackedMatrix* next = nullptr;
};

/// Chooses each GEMM's `Path`, tile and splits. It needs no GPU. Without `Blas`, the flat kernel takes every GEMM.
class GemmPlanner {
 public:
  GemmPlanner(DeviceInfo device, std::span<const GemmUse> uses, const Tuning& tuning = {});

  [[nodiscard]] bool expands(const MatrixShape& matrix, int tokens) const;
  /// The result has no splits if the GEMM `expands`.
  [[nodiscard]] StreamK schedule(const MatrixShape& matrix, int tokens) const;
  /// Whether some GEMM would have been expanded, had `Blas` been there.
  [[nodiscard]] bool misses_blas() const { return misses_blas_; }

 private:
  /// Where several uses have one shape, the first decides the crossovers, and all must allow sums to be rounded.
  struct Choices {
    Crossovers crossovers;
    bool may_round_sums = true;
  };

  DeviceInfo device_;
  std::map<MatrixShape, Choices> choices_;
  int least_tile_tokens_;
  bool misses_blas_ = false;
};

/// Launches GEMMs, and owns the scratch memory that they need.
class GemmRunner {
 public:
  GemmRunner(Context& context, std::span<const GemmUse> uses, const Tuning& tuning = {});

  [[nodiscard]] const GemmPlanner& planner() const { return planner_; }
  /// Where a GEMM leaves its partial sums. The next one overwrites them.
  [[nodiscard]] float* partials() const { return partials_.data(); }

  void launch(Gemm gemm, Stream stream) const;
  /// Plans and launches a GEMM. The result has a meaning only if the epilogue has no output.
  // NOLINTNEXTLINE(modernize-use-nodiscard)
  PartialSums multiply(const PackedMatrix& matrix, const Half* x, int tokens, const Epilogue& epilogue,
                       Stream stream) const;

 private:
  /// Expands the matrix a slab at a time, and calls `multiply(slab, weights)` for each.
  template <typename Multiply>
  void for_each_slab(const Gemm& gemm, Stream stream, const Multiply& multiply) const;
  /// The first leaves the sums to the next kernel, and the second applies the epilogue itself.
  void expand_and_multiply(const Gemm& gemm, Stream stream) const;
  void expand_and_activate(const Gemm& gemm, Stream stream) const;

  GemmPlanner planner_;
  DeviceBuffer<float> partials_;
  DeviceBuffer<float> mailboxes_;
  mutable Expander expander_;
  /// x, in the order of a matrix's columns.
  DeviceBuffer<Half> reordered_;
  std::unique_ptr<Blas> blas_;
};

/// The result of a GEMM that leaves its partial sums at `data`. Whoever adds them up also adds the bias.
inline PartialSums sums_of(const Gemm& gemm, const float* data) {
  return {.data = data, .bias = gemm.epilogue.bias, .schedule = gemm.schedule, .pitch = pitch_of(gemm.matrix->rows)};
}

}  // namespace halfweight::gpu
