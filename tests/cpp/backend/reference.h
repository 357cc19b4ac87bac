// A slow float64 interpreter of the plan, which shares no arithmetic with the back ends.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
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

/// One token's way through one router.
struct Route {
  /// The experts in their order of merit, so that the chosen ones come first.
  std::vector<int> order;
  std::vector<double> logits;
};

/// What a sequence's results depend on, besides its tokens.
struct Circumstances {
  /// For each position, the number of tokens in the step that ran it, which decides on FP8 activations. It is empty if
  /// no step was large enough for them.
  std::vector<int> step_tokens;
  /// By position and router. The reference follows the order of a route that is here already, and adds the others.
  std::map<std::pair<std::size_t, MatrixId>, Route> routes;
};

/// It rounds to FP8 where the plan says so, with either `Rounding`.
class Reference {
 public:
  Reference(const Plan& plan, const TensorSource& tensors, Rounding rounding);

  [[nodiscard]] const Plan& plan() const { return plan_; }

  /// The log-probabilities after each token of a sequence.
  [[nodiscard]] Rows log_probabilities(std::span<const Token> tokens) const;
  [[nodiscard]] Rows log_probabilities(std::span<const Token> tokens, Circumstances& circumstances) const;
  /// The residual stream of a sequence before the first block.
  [[nodiscard]] Rows embed(std::span<const Token> tokens) const;
  /// The residual stream after the last block. Adds the squares of each matrix's input to `taps`.
  [[nodiscard]] Rows run_blocks(Rows residual, Rows* taps = nullptr) const;

 private:
  struct Matrix {
    std::vector<double> weights;
    std::vector<float> bias;
    /// The weights in steps of at least `fp8_from` tokens. It is empty if the matrix never has FP8 activations.
    std::vector<double> fp8_weights;
    int fp8_from = 0;
  };
  struct Pass {
    Circumstances& circumstances;
    Rows* taps = nullptr;
  };

  [[nodiscard]] Matrix load(const PlannedMatrix& planned, const TensorSource& tensors) const;
  [[nodiscard]] Rows run_blocks(Rows residual, const Pass& pass) const;
  /// norm(residual), which a post-norm also leaves in `residual`.
  [[nodiscard]] Rows normed(NormId norm, Rows& residual) const;
  void add_branch(Rows branch, std::optional<NormId> norm, Rows& residual) const;
  [[nodiscard]] double rounded(double value) const;
  void normalize(const Norm& norm, std::span<double> row) const;
  [[nodiscard]] std::vector<double> multiply(MatrixId id, int expert, std::size_t position, std::vector<double> x,
                                             const Pass& pass) const;
  [[nodiscard]] Rows multiply(MatrixId id, Rows input, const Pass& pass) const;
  static void rotate(const Rope& rope, std::size_t position, std::span<double> head);
  void prepare_heads(const Attention& attention, std::size_t position, std::span<double> qkv) const;
  void round_cached(const Attention& attention, std::span<double> qkv) const;
  [[nodiscard]] Rows attend(const Attention& attention, Rows qkv) const;
  [[nodiscard]] std::vector<double> feed_forward(const Mlp& mlp, std::size_t position, const std::vector<double>& x,
                                                 const Pass& pass) const;

  Plan plan_;
  Rounding rounding_;
  std::vector<Matrix> matrices_;
  /// The weights and biases of norms, and the sinks, by name.
  std::map<std::string, std::vector<float>> vectors_;
};

}  // namespace halfweight::test
