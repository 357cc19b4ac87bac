// The parts of ADMM pruning that touch single weights, shared by host and device code. compress/admm.cpp has the loop.
//
// ADMM looks for the sparse Z that makes (Z - W0) H (Z - W0)^T least, where W0 is the source and H the damped Hessian.
// It keeps a dense solution W and a dual variable U. With a diagonal penalty P, an iteration is
//   Z = mask (W + U)      U = W + U - Z      W = W0 + (Z - U - W0) P (H + P)^-1
// Only the sum W + U is carried from one iteration to the next, as its difference from W0. So the GEMM computes just a
// correction, for which 16-bit operands are precise enough, and a matrix that loses no weight keeps all its bits.
#pragma once

#include "backend/pruning_rules.h"

namespace halfweight::pruning {

enum class AdmmPass : std::uint8_t {
  /// Sets the keys, from which a `Choice` makes the mask.
  kScore,
  /// Sets the gaps, and leaves U in the updates. Adding gaps (H + P)^-1 to those completes the iteration.
  kProject,
  /// Replaces the weights with Z.
  kSettle,
};

/// Arrays are row-major, in the device's memory.
struct AdmmState {
  /// [rows][columns]: W0.
  float* weights = nullptr;
  /// [rows][columns]: W + U - W0, which starts as zeros.
  float* updates = nullptr;
  /// [rows][columns]: (Z - U - W0) P.
  float* gaps = nullptr;
  /// [rows][columns].
  Key* keys = nullptr;
  /// [columns]: the root of P, which is in proportion to the norm of each input channel.
  const float* norms = nullptr;
  std::int64_t rows = 0;
  int columns = 0;

  /// Whether the mask drops this weight. One that is zero in the source is always dropped.
  [[nodiscard]] HALFWEIGHT_SHARED bool dropped(std::int64_t at, int column, const Choice& choice) const {
    bool goes = rank_of(keys[at], at) < choice.cut;
    if (choice.group != 0) {
      const int index = column % choice.group;
      const int rest = columns - (column - index);
      goes &= outranked(keys + at - index, rest < choice.group ? rest : choice.group, index, choice.kept);
    }
    goes |= keys[at] == 0;
    return goes;
  }

  /// A pass may take the weights in any order, or all at once.
  HALFWEIGHT_SHARED void apply(AdmmPass pass, const Choice& choice, std::int64_t row, int column) const {
    const std::int64_t at = (row * columns) + column;
    const float value = weights[at] + updates[at];
    if (pass == AdmmPass::kScore) {
      keys[at] = key_of(weights[at], std::abs(value * norms[column]));
    } else if (pass == AdmmPass::kProject) {
      const float dual = value * static_cast<float>(dropped(at, column, choice));  // A branch would be unpredictable.
      gaps[at] = (updates[at] - (2 * dual)) * norms[column] * norms[column];
      updates[at] = dual;
    } else {
      weights[at] = dropped(at, column, choice) ? 0 : kept_weight(weights[at], value);
    }
  }
};

}  // namespace halfweight::pruning
