#pragma once

#include <map>
#include <optional>
#include <span>

#include "backend/gpu/kernels/gemm/flat_gemm.h"
#include "backend/gpu/runtime/blas.h"
#include "backend/gpu/tuning/tuning.h"

namespace halfweight::gpu {

/// Multiplies by packed matrices, on the `Path` that the tuning names. It owns the scratch memory of all paths.
/// Without `Blas` the flat kernel takes every count of tokens.
class GemmRunner {
 public:
  struct Use {
    const PackedMatrix* matrix = nullptr;
    int max_tokens = 0;
    /// Its products are only ever asked for finished, which takes less scratch memory and time.
    bool has_epilogue = false;
  };

  explicit GemmRunner(std::span<const Use> uses, const Tuning& tuning = {});

  /// Queues x W^T, for x as [token][pitch]. The product lasts until the next call.
  PartialSums multiply(const PackedMatrix& matrix, const Half* x, int tokens, cudaStream_t stream) const;
  /// Queues the same product, and writes it out finished.
  void multiply(const PackedMatrix& matrix, const Half* x, int tokens, const Epilogue& epilogue,
                cudaStream_t stream) const;

  /// The same for a chain, if the product would take its tile. The chain has to find room for its sums.
  [[nodiscard]] std::optional<FlatProblem> for_chain(const PackedMatrix& matrix, const Half* x, int tokens,
                                                     const Epilogue& epilogue) const;

  /// Whether some product would have been expanded, had `Blas` been there.
  [[nodiscard]] bool misses_blas() const { return misses_blas_; }

 private:
  /// Has no runs if the product is expanded.
  [[nodiscard]] StreamK schedule(const PackedMatrix& matrix, int tokens) const;

  /// Of matrices with one key, the first use decides.
  std::map<MatrixShape, Crossovers> crossovers_;
  int padding_;
  bool misses_blas_ = false;
  DeviceBuffer<float> partials_;
  DeviceBuffer<float> mailboxes_;
  DeviceBuffer<Half> slab_;
  std::unique_ptr<Blas> blas_;
};

}  // namespace halfweight::gpu
