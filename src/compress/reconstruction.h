// The common parts of the methods that use a layer's Hessian to update its weights, so that its output changes least.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "backend/pruning.h"
#include "compress/block_weights.h"

namespace halfweight {

/// The Hessian's diagonal entry for an input channel that was always 0. It is tiny, so that channel is pruned first.
inline constexpr float kDeadDiagonal = 1e-20F;

/// What is added to each entry of a Hessian's diagonal, as shares of the diagonal's mean and of the entry itself.
struct Damping {
  double of_mean = 0;
  double of_entry = 0;
};

/// A Hessian that is ready for the solvers of all matrices that share its input.
struct Factorized {
  pruning::Hessian* hessian = nullptr;
  /// The diagonal of the Hessian as it was factorized: scaled to a mean of 1, and then damped.
  std::vector<float> diagonal;
  /// What the Hessian was multiplied by.
  float scale = 1;
  /// Whether it needed more damping than was asked for.
  bool overdamped = false;
  /// If not empty, the Hessian was reordered: its column i is the matrices' column `column_order[i]`.
  std::vector<std::int32_t> column_order;
};

/// The Hessian must be finite. If rounding has left it indefinite, it is damped further until it factorizes.
Factorized damp_and_factorize(pruning::Hessian& hessian, Damping damping);

/// Has `solve` change the matrix's weights as row-major floats. They are stored again in the matrix's type, with none
/// rounded to zero or to infinity. Returns how many are zero.
std::int64_t update_weights(StoredMatrix& matrix, const std::function<void(std::span<float>)>& solve);

}  // namespace halfweight
