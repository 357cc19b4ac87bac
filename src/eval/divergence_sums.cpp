#include "eval/divergence_sums.h"

#include <Eigen/Core>
#include <algorithm>
#include <cmath>

#include "base/parallel.h"

namespace halfweight::eval {
namespace {

// The log-probabilities at one position, as an expression that Eigen evaluates where it is used.
auto logprobs(const Predictions& predictions, std::int64_t position) {
  const std::int64_t width = std::ssize(predictions.logits) / std::ssize(predictions.positions);
  return Eigen::Map<const Eigen::ArrayXf>(predictions.logits.subspan(position * width).data(), width) -
         predictions.positions[position].log_sum;
}

}  // namespace

void DivergenceSums::add(const Predictions& model, const Predictions& source) {
  std::vector<float> divergences(source.positions.size());
  parallel_for(std::ssize(divergences), [&](std::int64_t i) {
    divergences[i] = (logprobs(source, i).exp() * (logprobs(source, i) - logprobs(model, i))).sum();
  });
  for (std::size_t i = 0; i < divergences.size(); ++i) {
    ++tokens_;
    if (model.positions[i].likeliest == source.positions[i].likeliest) ++agreements_;
    kl_ += divergences[i];
    logprob_ += model.positions[i].logprob;
    source_logprob_ += source.positions[i].logprob;
  }
}

void DivergenceSums::add(const DivergenceSums& other) {
  tokens_ += other.tokens_;
  agreements_ += other.agreements_;
  kl_ += other.kl_;
  logprob_ += other.logprob_;
  source_logprob_ += other.source_logprob_;
}

Divergence DivergenceSums::means() const {
  const auto count = static_cast<double>(tokens_);
  return {.tokens = tokens_,
          .kl = std::max(kl_ / count, 0.0),  // Rounding can take the sum for two like models just below 0.
          .top1_agreement = static_cast<double>(agreements_) / count,
          .perplexity = std::exp(-logprob_ / count),
          .source_perplexity = std::exp(-source_logprob_ / count)};
}

}  // namespace halfweight::eval
