// A slow float64 interpreter of the plan, which shares no arithmetic with the back ends.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "halfweight/request.h"
#include "model/plan.h"

namespace halfweight::test {

/// A row for each token.
using Rows = std::vector<std::vector<double>>;

enum class Rounding : std::uint8_t {
  kNone,
  /// Rounds all that a back end may round to the plan's type: matrix inputs, q, k, v and the attention probabilities.
  kHalf,
};

class Reference {
 public:
  Reference(const Plan& plan, const TensorSource& tensors, Rounding rounding);

  /// The log-probabilities after each token of a sequence.
  [[nodiscard]] Rows log_probabilities(std::span<const Token> tokens) const;
  /// The residual stream of a sequence before the first block.
  [[nodiscard]] Rows embed(std::span<const Token> tokens) const;
  /// The residual stream after the last block. Adds the squares of each matrix's input to `taps`.
  [[nodiscard]] Rows run_blocks(Rows residual, Rows* taps = nullptr) const;

 private:
  /// norm(residual), which a post-norm also leaves in `residual`.
  [[nodiscard]] Rows normed(NormId norm, Rows& residual) const;
  [[nodiscard]] double rounded(double value) const;
  void normalize(const Norm& norm, std::span<double> row) const;
  [[nodiscard]] Rows multiply(MatrixId id, Rows input, Rows* taps = nullptr) const;
  void rotate(const Rope& rope, const Norm& norm, std::size_t position, std::span<double> head) const;
  [[nodiscard]] Rows attend(const Attention& attention, Rows qkv) const;

  Plan plan_;
  Rounding rounding_;
  std::map<std::string, std::vector<double>> tensors_;
};

}  // namespace halfweight::test
