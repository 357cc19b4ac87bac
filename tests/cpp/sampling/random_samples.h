// Seeded rows of logits and sampling settings, for the tests of both samplers.
#pragma once

#include <cmath>
#include <initializer_list>
#include <random>
#include <vector>

#include "sampling/sample.h"

namespace halfweight::test {

template <typename T>
T one_of(std::mt19937& random, std::initializer_list<T> values) {
  return values.begin()[random() % values.size()];
}

/// Flat or peaked, and sometimes full of ties.
inline std::vector<float> random_logits(std::mt19937& random, int size) {
  std::normal_distribution<float> normal(one_of(random, {0.0F, -20.0F, 10.0F}), one_of(random, {0.01F, 1.0F, 4.0F}));
  const bool ties = random() % 4 == 0;
  std::vector<float> logits(size);
  for (float& logit : logits) logit = ties ? std::round(normal(random)) : normal(random);
  return logits;
}

/// A draw with any mix of filters, and no penalties.
inline SampleRequest random_draw(std::mt19937& random) {
  return {.seed = (std::uint64_t{random()} << 32U) | random(),
          .position = static_cast<int>(random() % 5000),
          .temperature = one_of(random, {0.0F, 0.1F, 0.7F, 1.0F, 1.0F, 5.0F}),
          .top_k = one_of(random, {0, 0, 0, 1, 2, 40, 3000}),
          .top_p = one_of(random, {1.0F, 1.0F, 1e-6F, 0.31F, 0.91F, 0.993F}),
          .min_p = one_of(random, {0.0F, 0.0F, 0.0F, 0.02F, 0.3F, 1.0F})};
}

}  // namespace halfweight::test
