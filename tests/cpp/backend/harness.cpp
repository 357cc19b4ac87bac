#include "backend/harness.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/near_ties.h"
#include "base/parallel.h"

namespace halfweight::test {
namespace {

std::vector<int> shuffled(int count, std::mt19937& random) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  std::ranges::shuffle(numbers, random);
  return numbers;
}

int take(std::vector<int>& pool) {
  const int last = pool.at(pool.size() - 1);
  pool.pop_back();
  return last;
}

}  // namespace

void expect_within_rounding(const Rows& actual, const Rows& exact, const Rows& rounded) {
  // A back end rounds in other places than the reference, so its error is another draw from a like distribution:
  // close on average, and looser for a single row.
  constexpr double kOverall = 2;
  constexpr double kOneRow = 4;
  ASSERT_FALSE(actual.empty());
  double actual_squares = 0;
  double rounded_squares = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    ASSERT_EQ(actual[i].size(), exact[i].size()) << "row " << i << " is missing or not finite";
    actual_squares += std::pow(distance(actual[i], exact[i]), 2);
    rounded_squares += std::pow(distance(rounded[i], exact[i]), 2);
  }
  const double typical = std::sqrt(rounded_squares / static_cast<double>(actual.size()));
  for (std::size_t i = 0; i < actual.size(); ++i) {
    ASSERT_LE(distance(actual[i], exact[i]), kOneRow * std::max(typical, distance(rounded[i], exact[i])))
        << "row " << i << " of " << actual.size();
  }
  EXPECT_LE(std::sqrt(actual_squares), kOverall * std::sqrt(rounded_squares));
}

Harness::Harness(Device device, const Plan& plan, const TensorSource& tensors, Limits limits)
    : vocab_size_(plan.vocab_size),
      exact_(plan, tensors, Rounding::kNone),
      rounded_(plan, tensors, Rounding::kHalf),
      backend_(make_backend(device, plan, tensors,
                            {.max_slots = limits.slots,
                             .max_tokens = limits.tokens,
                             .max_samples = std::max(limits.slots, limits.tokens),
                             .max_positions = limits.positions,
                             .token_count = plan.vocab_size,
                             .max_verified_tokens = limits.verified},
                            {})),
      free_slots_(shuffled(limits.slots, random_)),
      free_pages_(shuffled(limits.pages, random_)) {
  backend_->allocate_cache(limits.pages);
}

int Harness::add(std::vector<Token> prompt) {
  const int size = static_cast<int>(prompt.size());
  requests_.push_back({.slot = take(free_slots_), .tokens = std::move(prompt), .prompt_size = size});
  return static_cast<int>(requests_.size()) - 1;
}

int Harness::add_random(int length) {
  std::vector<Token> prompt(length);
  std::uniform_int_distribution<Token> token(1, vocab_size_ - 1);
  std::ranges::generate(prompt, [&] { return token(random_); });
  return add(std::move(prompt));
}

void Harness::release(int index) {
  const Request& request = requests_[index];
  free_slots_.push_back(request.slot);
  free_pages_.insert(free_pages_.end(), request.pages.begin(), request.pages.end());
}

void Harness::step(std::vector<Feed> feeds, bool verifies) {
  std::ranges::stable_sort(feeds, {}, [](const Feed& feed) { return feed.count != 1; });
  Step step{.verifies = verifies};
  std::vector<Asked> asked;
  for (const Feed& feed : feeds) {
    Request& request = requests_[feed.request];
    const int end = request.fed + feed.count;
    while (std::ssize(request.pages) * kPageTokens < end) request.pages.push_back(take(free_pages_));
    step.segments.push_back(
        {.slot = request.slot, .position = request.fed, .count = feed.count, .pages = request.pages});
    for (int position = request.fed; position < end; ++position) {
      step.tokens.push_back(position < request.prompt_size ? request.tokens[position] : kLastDrawn);
      if (feed.ask == Ask::kNothing || (feed.ask == Ask::kLast && position + 1 < end)) continue;
      const Token target = position + 1 < request.prompt_size ? request.tokens[position + 1] : kDraw;
      step.samples.push_back({.row = static_cast<int>(step.tokens.size()) - 1,
                              .slot = request.slot,
                              .target = target,
                              .top = vocab_size_,
                              .seed = static_cast<std::uint64_t>(feed.request),
                              .position = position + 1,
                              .temperature = 1});
      asked.push_back({.request = feed.request, .position = position, .target = target});
    }
    request.fed = end;
  }
  for (const Feed& feed : feeds) {
    Request& request = requests_[feed.request];
    request.step_tokens.resize(request.fed, static_cast<int>(step.tokens.size()));
  }
  if (std::ssize(in_flight_) == backend_->pipeline_depth()) collect();
  backend_->submit(step);
  in_flight_.push_back(std::move(asked));
}

void Harness::decode(const std::vector<int>& requests, int steps) {
  std::vector<Feed> feeds(requests.size());
  std::ranges::transform(requests, feeds.begin(), [](int request) { return Feed{.request = request}; });
  for (int i = 0; i < steps; ++i) {
    std::ranges::shuffle(feeds, random_);
    step(feeds);
  }
}

void Harness::drain() {
  while (!in_flight_.empty()) collect();
}

void Harness::collect() {
  const std::vector<Asked> asked = std::move(in_flight_.front());
  in_flight_.pop_front();
  const std::vector<SampleResult> answers = backend_->collect();
  ASSERT_EQ(answers.size(), asked.size());
  for (std::size_t i = 0; i < asked.size(); ++i) record(asked[i], answers[i]);
}

void Harness::record(const Asked& asked, const SampleResult& answer) {
  Request& request = requests_[asked.request];
  const Logprob& chosen = answer.logprobs.chosen;
  ASSERT_TRUE(chosen.token >= 0 && chosen.token < vocab_size_) << chosen.token;
  if (asked.target == kDraw) request.tokens.push_back(chosen.token);
  std::vector<double>& row = request.answers[asked.position];
  if (!answer.finite) return;

  ASSERT_EQ(std::ssize(answer.logprobs.top), vocab_size_);
  row.assign(vocab_size_, std::nan(""));
  for (const Logprob& entry : answer.logprobs.top) row.at(entry.token) = entry.logprob;
  EXPECT_EQ(chosen.token, request.tokens.at(asked.position + 1));
  EXPECT_NEAR(chosen.logprob, row[chosen.token], 1e-5);
}

void Harness::expect_correct(int ignored) {
  drain();
  std::vector<Expected> expected(requests_.size());
  parallel_for(std::ssize(expected), [&](std::int64_t i) {
    const Request& request = requests_[i];
    if (std::ssize(request.tokens) < request.fed) throw std::logic_error("a draw is missing");
    if (i == ignored) return;
    expected[i] = expected_answers(exact_, rounded_, std::span(request.tokens).first(request.fed), request.step_tokens,
                                   request.answers);
  });
  Rows actual;
  Rows exact;
  Rows rounded;
  for (std::int64_t i = 0; i < std::ssize(requests_); ++i) {
    if (i == ignored) continue;
    for (const auto& [position, row] : requests_[i].answers) {
      actual.push_back(row);
      exact.push_back(expected[i].exact[position]);
      rounded.push_back(expected[i].rounded[position]);
    }
  }
  SCOPED_TRACE("rows are the answers by request, then by position");
  expect_within_rounding(actual, exact, rounded);
}

void expect_correct_steps(Device device, const Plan& plan, const TensorSource& tensors, int length) {
  using Ask = Harness::Ask;
  Harness harness(device, plan, tensors,
                  {.tokens = std::max(Limits{}.tokens, length), .positions = std::max(Limits{}.positions, length + 5)});
  const int longer = harness.add_random(length);
  const int shorter = harness.add_random(15);
  harness.step({{longer, length - 21, Ask::kAll}, {shorter, 15, Ask::kAll}});
  harness.step({{longer, 21, Ask::kAll}, {shorter}});
  harness.decode({longer, shorter}, 3);
  harness.decode({longer}, 2);
  harness.expect_correct();
}

}  // namespace halfweight::test
