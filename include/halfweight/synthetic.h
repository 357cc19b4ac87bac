// Generated weights with the shapes of real models, for benchmarks.
#pragma once

#include <cstdint>
#include <string>

#include "halfweight/options.h"

namespace halfweight {

/// Where generated weights have their zeros.
enum class SyntheticMask : std::uint8_t {
  /// Small weights and weak input channels go first, as with Wanda.
  kWanda,
  /// Each weight is zero with the same probability, whatever its neighbours are.
  kIndependent,
  /// Two of every four consecutive weights are zero, so the sparsity is 0.5.
  kTwoFour,
  /// As `kWanda`, but one block of 64 x 128 weights in a hundred is not pruned.
  kPatchy,
  /// As `kWanda`, but 3% of the non-zeros are too small for the 12-bit code.
  kTiny,
};

/// A named model shape with generated weights. Give it wherever a `ModelSource` is taken.
struct SyntheticModel {
  std::string shape;
  double sparsity = 0.5;
  SyntheticMask mask = SyntheticMask::kWanda;

  operator ModelSource() const;  // NOLINT(*-explicit-constructor)
};

}  // namespace halfweight
