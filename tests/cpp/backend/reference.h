// A slow float64 interpreter of the step plan, which shares no arithmetic with the back ends.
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
  /// All that a back end may round to the plan's type: matrix inputs, q, k, v and the attention probabilities.
  kHalf,
};

class Reference {
 public:
  Reference(const Plan& plan, const TensorSource& tensors, Rounding rounding);

  /// The log-probabilities after each token of a sequence.
  [[nodiscard]] Rows log_probabilities(std::span<const Token> tokens) const;
  /// The stream of a sequence after a block's plan. Adds the squares of each operation's input to `taps`.
  [[nodiscard]] Rows run_block(Rows stream, Rows& taps) const;

 private:
  [[nodiscard]] Rows run(std::span<const Token> tokens, Rows stream, Rows* taps) const;
  /// Sets `stream` and `branch` to a row for each token.
  void embed(const Embed& embed, std::span<const Token> tokens, Rows& stream, Rows& branch) const;
  /// norm(stream), which a post-norm also leaves in `stream`.
  [[nodiscard]] Rows normed(const Norm& norm, Rows& stream) const;
  [[nodiscard]] double rounded(double value) const;
  void normalize(const Norm& norm, std::span<double> row) const;
  [[nodiscard]] Rows multiply(const Linear& linear, Rows input, std::vector<double>* tap) const;
  void turn(const Norm& norm, std::size_t position, std::span<double> head) const;
  [[nodiscard]] Rows attend(const Attend& attend, Rows qkv) const;

  Plan plan_;
  Rounding rounding_;
  std::map<std::string, std::vector<double>> tensors_;
};

}  // namespace halfweight::test
