#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "halfweight/synthetic.h"
#include "model/plan.h"

namespace halfweight {

/// The share of a matrix's positions that hold a value about 2^-24 of the typical one. Real matrices have such values,
/// and they fall outside the 12-bit code's window of 16 binades, so benchmarks pay for outliers as real models do.
/// Under a 2:4 mask they replace only non-zeros, so that half as many remain.
inline constexpr double kTinyShareOfPruned = 5e-5;
inline constexpr double kTinyShareOfDense = 3e-4;

/// Generates any rows of the given tensors on demand. A value depends only on its tensor's name and its position.
/// Block matrices get the mask; all other tensors are dense.
class SyntheticTensors : public TensorSource {
 public:
  SyntheticTensors(std::span<const PlannedTensor> tensors, double sparsity, SyntheticMask mask);

  [[nodiscard]] const TensorInfo& info(const std::string& name) const override { return tensors_.at(name).info; }
  void read_rows(const std::string& name, std::int64_t first_row, DType dtype, std::span<Half> out) const override;
  [[nodiscard]] std::vector<float> read_vector(const std::string& name) const override;

 private:
  struct Tensor {
    TensorInfo info;
    /// The mean of a vector's values.
    double mean = 0;
    std::uint64_t seed = 0;
    double tiny_share = 0;
    /// For each column, the highest rank of magnitude that is pruned.
    std::span<const std::int16_t> cuts;
  };
  SyntheticMask mask_;
  std::map<std::string, Tensor> tensors_;
  /// By width and sparsity. Each table is stored twice over, so that a matrix can start at any column of it.
  std::map<std::pair<std::int64_t, double>, std::vector<std::int16_t>> cut_tables_;
};

}  // namespace halfweight
