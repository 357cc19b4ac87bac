// Decodes given tokens on the GPU, so that runs can be compared exactly.
#pragma once

#include <algorithm>
#include <numeric>

#include "backend/gpu/kernels/common/step_tables.h"
#include "backend/harness.h"
#include "gpu/fixture.h"
#include "support/tiny_model.h"

namespace halfweight::test {

inline constexpr Techniques kSeparate{.persistent = false};

inline constexpr int kRequests = 12;
inline constexpr int kPositions = 1280;
inline constexpr int kVocabSize = 64;

/// What to decode. Every token is given, so that all runs see the same.
struct Script {
  /// For each request, the tokens that are prefilled. With over 128, its attention is split.
  std::array<int, kRequests> contexts{};
  /// For each step, how many of the first requests take part.
  std::vector<int> batches = {1, 2, 3, 4, 5, 6, 7, 8};
  /// Off: an answer is the log-probability of the next token alone.
  bool lists_all = true;
  /// The one place of token 0.
  int marked_request = -1;
  int marked_position = 0;

  [[nodiscard]] Token token(int request, int position) const {
    if (request == marked_request && position == marked_position) return 0;
    return 1 + (((position * position / 3) + (5 * position) + (11 * request)) % (kVocabSize - 1));
  }
  [[nodiscard]] std::vector<Token> tokens(int request, int count) const {
    std::vector<Token> tokens(count);
    for (int i = 0; i < count; ++i) tokens[i] = token(request, i);
    return tokens;
  }
  [[nodiscard]] int steps_of(int request) const {
    return static_cast<int>(std::ranges::count_if(batches, [&](int batch) { return request < batch; }));
  }
};

/// For each request, a row for each of its steps, which is empty if the logits were not finite.
using Answers = std::array<Rows, kRequests>;

inline Rows joined(const Answers& answers) {
  Rows rows;
  for (const Rows& each : answers) rows.insert(rows.end(), each.begin(), each.end());
  return rows;
}

class Player {
 public:
  Player(const TinySpec& spec, const TensorSource& tensors, Techniques techniques = {}, Storage storage = {})
      : Player(tiny_plan(spec), tensors, techniques, storage) {}

  Player(const Plan& plan, const TensorSource& tensors, Techniques techniques = {}, Storage storage = {})
      : is_persistent_(techniques.persistent && runs(gpu::KernelSet::kHopper)),
        backend_(gpu::make_backend(with_storage(plan, storage), tensors,
                                   {.max_slots = kRequests,
                                    .max_tokens = 256,
                                    .max_samples = kRequests,
                                    .max_positions = kPositions,
                                    .token_count = kVocabSize},
                                   {}, techniques)) {
    std::iota(pages_.begin(), pages_.end(), 0);
    backend_->allocate_cache(static_cast<int>(pages_.size()));
  }

  /// Starts from position 0, and keeps two steps in flight. Expects each step that is small enough to take the
  /// persistent kernel, if there is one.
  Answers play(const Script& script) {
    const std::int64_t persistent_before = stats().persistent_steps;
    std::array positions = script.contexts;
    for (int request = 0; request < kRequests; ++request) {
      if (positions[request] == 0) continue;
      backend_->submit({.segments = {segment(request, 0, positions[request])},
                        .tokens = script.tokens(request, positions[request])});
      backend_->collect();
    }
    Answers answers;
    for (std::size_t i = 0; i < script.batches.size(); ++i) {
      Step step;
      for (int request = 0; request < script.batches[i]; ++request) {
        const int position = positions[request]++;
        step.segments.push_back(segment(request, position, 1));
        step.tokens.push_back(script.token(request, position));
        step.samples.push_back({.row = request,
                                .slot = request,
                                .target = script.token(request, position + 1),
                                .top = script.lists_all ? kVocabSize : 0,
                                .position = position + 1,
                                .temperature = 1});
      }
      backend_->submit(step);
      if (i > 0) collect(answers);
    }
    collect(answers);
    const auto takes = [&](int batch) { return is_persistent_ && batch <= gpu::kMaxPersistentRows; };
    EXPECT_EQ(stats().persistent_steps - persistent_before, std::ranges::count_if(script.batches, takes));
    return answers;
  }

  [[nodiscard]] EngineStats stats() const { return backend_->stats(); }
  [[nodiscard]] std::vector<std::string> notices() const { return backend_->notices(); }

 private:
  static constexpr std::size_t kPagesEach = kPositions / kPageTokens;

  [[nodiscard]] Segment segment(int request, int position, int count) const {
    return {request, position, count, std::span(pages_).subspan(request * kPagesEach, kPagesEach)};
  }

  void collect(Answers& answers) {
    std::size_t request = 0;
    for (const SampleResult& answer : backend_->collect()) {
      std::vector<double>& row = answers[request++].emplace_back();
      if (!answer.finite) continue;
      row.assign(std::max<std::size_t>(1, answer.logprobs.top.size()), answer.logprobs.chosen.logprob);
      for (const Logprob& entry : answer.logprobs.top) row.at(entry.token) = entry.logprob;
    }
  }

  bool is_persistent_;
  std::unique_ptr<Backend> backend_;
  std::array<int, kRequests * kPagesEach> pages_{};
};

/// With up to 12 requests, steps go back and forth between the persistent kernel and separate kernels.
inline Script changing_batches(int steps) {
  Script script{.batches = std::vector<int>(steps), .lists_all = false};
  std::mt19937 random(5);
  std::ranges::generate(script.batches, [&] { return std::uniform_int_distribution(1, kRequests)(random); });
  return script;
}

}  // namespace halfweight::test
