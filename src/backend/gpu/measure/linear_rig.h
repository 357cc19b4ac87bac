// One matrix outside a model, for benchmarks and tuning. It is timed as a layer of a chain: its weights are never in
// the L2 cache, and each call waits for the whole result of the last, and includes the reduction and the 16-bit output.
#pragma once

#include <vector>

#include "backend/gpu/exec/gemm_runner.h"
#include "backend/gpu/exec/uploader.h"

namespace halfweight::gpu {

/// A tuning that sends all of a matrix's products down one path, as far as that path goes.
Tuning only(Path path, const MatrixShape& matrix);

class LinearRig {
 public:
  /// Unless `has_epilogue`, a second kernel always makes the output, in place of the one that reads a model's partial
  /// sums.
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
  /// Microseconds a call. The product is left in `out`.
  [[nodiscard]] double time(const GemmRunner& runner, int tokens) const;

 private:
  bool has_epilogue_;
  Stream stream_;
  std::vector<PackedMatrix> copies_;
  DeviceBuffer<Half> x_;
  DeviceBuffer<Half> out_;
};

/// The length of a timed chain: enough calls to leave the L2 cache, and to hide the graph's start.
int timed_calls(int copies, int tokens);

}  // namespace halfweight::gpu
