// One matrix outside a model, for benchmarks and tuning. It is timed as in a model: its weights are never in the L2
// cache, and each call waits for the whole result of the last, and includes the reduction and the 16-bit output.
#pragma once

#include <vector>

#include "backend/gpu/exec/gemm_runner.h"
#include "backend/gpu/exec/uploader.h"

namespace halfweight::gpu {

/// A tuning that sends all of a matrix's GEMMs down one path, as far as that path goes.
Tuning only(Path path, const MatrixShape& matrix);

class LinearRig {
 public:
  /// Without `has_epilogue`, a second kernel always adds up the partial sums, as the next kernel of a model would.
  LinearRig(const PlannedMatrix& planned, const TensorSource& tensors, DType dtype, int max_tokens, bool has_epilogue,
            Stream stream);

  [[nodiscard]] const PackedMatrix& matrix() const { return copies_.front(); }
  [[nodiscard]] MatrixShape shape() const { return matrix().shape(); }
  [[nodiscard]] Crossovers crossovers(const Tuning& tuning) const {
    return tuning.crossovers(stream_.device(), shape(), has_epilogue_);
  }
  /// Random values: [token][pitch].
  [[nodiscard]] const Half* x() const { return x_.data(); }
  /// [token][row].
  [[nodiscard]] Half* out() const { return out_.data(); }

  [[nodiscard]] GemmRunner runner(const Tuning& tuning, int max_tokens) const;
  /// Returns the microseconds per call. The GEMM's result is left in `out`.
  [[nodiscard]] double time(const GemmRunner& runner, int tokens) const;

 private:
  bool has_epilogue_;
  bool may_round_sums_;
  Stream stream_;
  std::vector<PackedMatrix> copies_;
  DeviceBuffer<Half> x_;
  DeviceBuffer<Half> out_;
};

/// How many calls to time together: enough to leave the L2 cache, and to hide the graph's start.
int timed_calls(int copies, int tokens);

}  // namespace halfweight::gpu
