#include "backend/near_ties.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>
#include <utility>

namespace halfweight::test {
namespace {

// An answer is far off beyond this many times the median distance between the two references.
constexpr double kFarOff = 2.5;
// Two logits nearly tie within this many times the root mean square of what rounding does to a logit.
constexpr double kNearTie = 8;
// A swap must remove this share of the squared error of the answer that it is tried for.
constexpr double kLeastGain = 1.0 / 3;
// A wrong back end is far off everywhere, and this keeps its test from taking long to fail.
constexpr int kMostTrials = 400;

using Place = std::pair<std::size_t, MatrixId>;

// Exchanges the experts at two ranks of a route.
struct Swap {
  Place place;
  int chosen = 0;
  int rival = 0;
};

// The swaps of near ties at `position` and before it, the latest first.
std::vector<Swap> near_ties(const Plan& plan, const Circumstances& circumstances, std::size_t position, double margin) {
  std::map<MatrixId, int> chosen_of;
  for (const auto& [attention, mlp] : plan.blocks) {
    if (mlp.router) chosen_of[mlp.router->matrix] = mlp.router->chosen;
  }
  std::vector<Swap> swaps;
  for (const auto& [place, route] : circumstances.routes) {
    if (place.first > position) break;
    const int chosen = chosen_of.at(place.second);
    for (int i = 0; i < chosen; ++i) {
      for (int j = chosen; j < std::ssize(route.order); ++j) {
        if (route.logits[route.order[i]] - route.logits[route.order[j]] < margin) swaps.push_back({place, i, j});
      }
    }
  }
  std::ranges::stable_sort(swaps, std::greater{}, [](const Swap& swap) { return swap.place.first; });
  return swaps;
}

// The routes after the swapped one are dropped, so that the reference works them out again.
Circumstances with_swap(Circumstances circumstances, const Swap& swap) {
  const auto route = circumstances.routes.find(swap.place);
  std::swap(route->second.order[swap.chosen], route->second.order[swap.rival]);
  circumstances.routes.erase(std::next(route), circumstances.routes.end());
  return circumstances;
}

double logit_error(const Circumstances& exact, const Circumstances& rounded) {
  double squares = 0;
  for (const auto& [place, route] : exact.routes) {
    squares +=
        std::pow(distance(route.logits, rounded.routes.at(place).logits), 2) / static_cast<double>(route.logits.size());
  }
  return std::sqrt(squares / static_cast<double>(exact.routes.size()));
}

// The sum of the squared distances of the answers from `rows`, as far as those go.
double squared_error(const std::map<int, std::vector<double>>& answers, std::span<const std::vector<double>> rows) {
  double sum = 0;
  for (const auto& [position, answer] : answers) {
    if (position < std::ssize(rows)) sum += std::pow(distance(answer, rows[position]), 2);
  }
  return sum;
}

double median_distance(const Expected& expected) {
  std::vector<double> distances(expected.exact.size());
  std::ranges::transform(expected.exact, expected.rounded, distances.begin(), distance);
  std::ranges::sort(distances);
  return distances[distances.size() / 2];
}

}  // namespace

double distance(const std::vector<double>& a, const std::vector<double>& b) {
  double sum = 0;
  for (std::size_t i = 0; i < a.size(); ++i) sum += (a[i] - b[i]) * (a[i] - b[i]);
  return std::sqrt(sum);
}

Expected expected_answers(const Reference& exact, const Reference& rounded, std::span<const Token> tokens,
                          const std::vector<int>& step_tokens, const std::map<int, std::vector<double>>& answers) {
  Circumstances circumstances{.step_tokens = step_tokens};
  Expected expected{.exact = exact.log_probabilities(tokens, circumstances)};
  Circumstances after_rounding = circumstances;
  expected.rounded = rounded.log_probabilities(tokens, after_rounding);
  if (circumstances.routes.empty()) return expected;

  const double margin = kNearTie * logit_error(circumstances, after_rounding);
  const double far_off = kFarOff * median_distance(expected);
  int trials = 0;
  // Makes the swap that helps most, and returns whether there is one. The first that suffices is taken. A swap is
  // judged by all answers so far, since one that spoils its own token's answer may by chance help a later one a little.
  const auto improve = [&](std::size_t position, const std::vector<double>& answer) {
    double least = squared_error(answers, std::span(expected.exact).first(position + 1)) -
                   (kLeastGain * std::pow(distance(answer, expected.exact[position]), 2));
    std::optional<Circumstances> best;
    bool suffices = false;
    // A swap changes the logits of its token's later routers, and may help only together with a near tie among those.
    const std::function<void(const Circumstances&, const Swap&)> try_swap = [&](const auto& before, const Swap& swap) {
      if (suffices || ++trials > kMostTrials) return;
      Circumstances trial = with_swap(before, swap);
      const Rows rows = exact.log_probabilities(tokens.first(position + 1), trial);
      if (const double error = squared_error(answers, rows); error < least) {
        least = error;
        best = trial;
        suffices = distance(answer, rows.back()) <= far_off;
      }
      for (const Swap& next : near_ties(exact.plan(), trial, swap.place.first, margin)) {
        if (next.place > swap.place) try_swap(trial, next);
      }
    };
    for (const Swap& swap : near_ties(exact.plan(), circumstances, position, margin)) {
      if (best && swap.place.first < position) break;
      try_swap(circumstances, swap);
    }
    if (!best) return false;
    circumstances = *std::move(best);
    expected.exact = exact.log_probabilities(tokens, circumstances);
    return true;
  };
  for (const auto& [position, answer] : answers) {
    while (distance(answer, expected.exact[position]) > far_off && improve(position, answer)) {
    }
  }
  if (trials > 0) expected.rounded = rounded.log_probabilities(tokens, circumstances);
  return expected;
}

}  // namespace halfweight::test
