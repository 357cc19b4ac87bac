#include "eval/predictor.h"

#include <algorithm>
#include <numeric>

#include "base/portable.h"
#include "engine/validation.h"
#include "eval/scoring_model.h"

namespace halfweight::eval {

Predictor::Predictor(const ModelSource& source, const EngineOptions& options, const Progress& progress)
    : model_(load_for_scoring(source, options, progress)), pages_(model_.scheduling.pages) {
  std::iota(pages_.begin(), pages_.end(), 0);
}

std::vector<Chunk> Predictor::chunks(const Window& window) const {
  check_tokens(window.tokens, "the text", info().vocab_size);
  const BackendOptions& bounds = model_.scheduling.backend;
  std::vector<Chunk> chunks;
  // Position p predicts token p + 1, so the last token is never computed.
  for (int first = 0; first < window.length() - 1; first = chunks.back().end) {
    const int first_asked = std::max(first, window.first_scored - 1);
    chunks.push_back(
        {first, std::min({window.length() - 1, first + bounds.max_tokens, first_asked + bounds.max_samples})});
  }
  return chunks;
}

Predictions Predictor::predict(const Window& window, Chunk chunk) {
  const std::span<const int> pages = std::span(pages_).first(ceil_div(chunk.end, kPageTokens));
  Step step{.segments = {{.position = chunk.first, .count = chunk.end - chunk.first, .pages = pages}},
            .tokens = {window.tokens.begin() + chunk.first, window.tokens.begin() + chunk.end},
            .keeps_logits = true};
  for (int position = std::max(chunk.first, window.first_scored - 1); position < chunk.end; ++position) {
    step.samples.push_back({.row = position - chunk.first, .target = window.tokens[position + 1], .top = 1});
  }
  model_.backend->submit(step);
  const std::vector<SampleResult> results = model_.backend->collect();

  Predictions predictions{.logits = model_.backend->logits()};
  std::size_t row = 0;
  for (const SampleResult& result : results) {
    if (!result.finite) throw Error(model_.scheduling.overflow_message);
    const Logprob& best = result.logprobs.top.front();
    predictions.positions.push_back({.logprob = result.logprobs.chosen.logprob,
                                     .log_sum = predictions.logits[row + best.token] - best.logprob,
                                     .likeliest = best.token});
    row += info().vocab_size;
  }
  return predictions;
}

}  // namespace halfweight::eval
