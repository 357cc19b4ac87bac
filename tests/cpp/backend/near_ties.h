// Rounding may swap two experts whose logits nearly tie. That changes the token's answer by far more than rounding
// does, and through attention every later answer too. To hold those answers to the usual bound, the reference has to
// take the same experts as the back end, which it finds from the answers alone.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "backend/reference.h"

namespace halfweight::test {

double distance(const std::vector<double>& a, const std::vector<double>& b);

/// The log-probabilities from the two references, which took the same experts.
struct Expected {
  Rows exact;
  Rows rounded;
};

/// `answers` are the back end's log-probabilities, by position. Experts are swapped only where their logits differ by
/// no more than rounding explains, and only if that brings the reference nearer to an answer that was far off,
/// without taking it further from the earlier ones.
Expected expected_answers(const Reference& exact, const Reference& rounded, std::span<const Token> tokens,
                          const std::vector<int>& step_tokens, const std::map<int, std::vector<double>>& answers);

}  // namespace halfweight::test
