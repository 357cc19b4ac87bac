// The GEMMs of `--activations fp8`: what they keep of each matrix, and the kernels that one of them takes.
#pragma once

#include <optional>
#include <set>
#include <tuple>

#include "backend/gpu/exec/expander.h"
#include "backend/gpu/kernels/fp8_gemm/fp8_gemm.h"

namespace halfweight::gpu {

/// A packed matrix as FP8 GEMMs see it.
struct Fp8Matrix {
  /// GEMMs of fewer tokens are exact.
  int least_tokens = 0;
  /// It has no tiles if the matrix must be rounded into scratch memory for each GEMM.
  fp8::Weights weights;
  /// What `weights` points to if the matrix does not keep its levels.
  DeviceBuffer<float> rounding_scales;
  DeviceBuffer<float> level_factors;

  /// What is rounded for each GEMM. It has no matrix if the GEMM reads the packed tiles.
  [[nodiscard]] Slab slab(const PackedMatrix& matrix) const {
    return weights.tiles == nullptr ? Slab{&matrix, 0, matrix.rows, weights.row_scales} : Slab{};
  }

  /// Nothing if the GPU has no FP8 GEMM.
  static std::optional<Fp8Matrix> of(const PackedMatrix& matrix, Stream stream);
};

/// x W^T in FP8. Unless the epilogue has an output, the result is left as `PartialSums`.
struct Fp8Gemm {
  const PackedMatrix* matrix = nullptr;
  /// [token][pitch], or null if `Fp8Runner::normalize` has just made the input.
  const Half* x = nullptr;
  fp8::Problem problem;
  /// What this GEMM rounds into scratch memory, if anything, and then what the step's next such GEMM does.
  Slab slab;
  Slab next;
};

/// Plans and launches FP8 GEMMs, and owns the scratch memory that they need.
class Fp8Runner {
 public:
  explicit Fp8Runner(DeviceInfo device) : device_(std::move(device)) {}

  /// Makes room for a matrix's GEMMs. Call it for every matrix before planning any.
  void reserve(const PackedMatrix& matrix, const Fp8Matrix& fp8, int max_tokens, bool has_epilogue);

  [[nodiscard]] Fp8Gemm plan(const PackedMatrix& matrix, const Fp8Matrix& fp8, const Half* x, int tokens,
                             const Epilogue& epilogue) const;

  /// Runs a norm whose output becomes the next GEMM's input. That GEMM's matrix must have no column order.
  void normalize(const NormArguments& norm, int tokens, Stream stream) const;
  void launch(Fp8Gemm gemm, Stream stream) const;

 private:
  [[nodiscard]] fp8::Input input() const { return {levels_.data(), scales_.data()}; }

  DeviceInfo device_;
  /// The uses for which `sums_` has room.
  std::set<std::tuple<MatrixShape, format::GroupFields, int, bool>> reserved_;
  DeviceBuffer<Half> reordered_;
  DeviceBuffer<std::uint8_t> levels_;
  DeviceBuffer<Half> scales_;
  mutable Expander expander_;
  DeviceBuffer<Half> sums_;
};

}  // namespace halfweight::gpu
