#pragma once

#include <cstdint>

#include "eval/predictor.h"

namespace halfweight::eval {

/// Sums over positions, from which the means of a `Divergence` are computed.
class DivergenceSums {
 public:
  /// Both predictions must be of the same positions. The result does not depend on the number of threads.
  void add(const Predictions& model, const Predictions& source);
  void add(const DivergenceSums& other);

  [[nodiscard]] Divergence means() const;

 private:
  std::int64_t tokens_ = 0;
  std::int64_t agreements_ = 0;
  double kl_ = 0;
  double logprob_ = 0;
  double source_logprob_ = 0;
};

}  // namespace halfweight::eval
