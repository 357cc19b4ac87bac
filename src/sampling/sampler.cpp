#include "sampling/sampler.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>

#include "base/parallel.h"

namespace halfweight::sampling {
namespace {

// The two passes that every draw makes reduce integers and have no early exit, so that the compiler vectorizes them.

bool all_finite(std::span<const float> logits) {
  constexpr int kInfinityBits = 0xFF << kMantissaBits;
  int faults = 0;
  for (const float logit : logits) faults |= static_cast<int>((cast_bits<int>(logit) & kInfinityBits) == kInfinityBits);
  return faults == 0;
}

/// The lowest id with the largest logit.
Token favourite_of(std::span<const float> logits) {
  // Maps the bits of floats to integers of the same order, and back.
  const auto flip = [](int bits) { return bits ^ ((bits >> 31) & std::numeric_limits<int>::max()); };
  int peak = std::numeric_limits<int>::min();
  for (const float logit : logits) peak = std::max(peak, flip(cast_bits<int>(logit)));
  return static_cast<Token>(std::ranges::find(logits, cast_bits<float>(flip(peak))) - logits.begin());
}

/// The depth of the last token that a cut keeps.
template <typename Cut>
int last_depth(std::span<const float> logits, const Scale& scale, const Cut& cut) {
  struct Entry {
    int depth;
    std::uint32_t weight;
  };
  std::vector<Entry> entries;
  entries.reserve(logits.size());
  std::uint64_t total = 0;
  for (const float logit : logits) {
    const std::uint32_t weight = scale.keeps(logit) ? Cut::weight(scale, logit) : 0;
    if (weight == 0) continue;
    entries.push_back({.depth = scale.depth(logit), .weight = weight});
    total += weight;
  }

  std::uint64_t quota = cut.quota(total);
  for (int shift = kDepthBits - kDigitBits; shift >= 0; shift -= kDigitBits) {
    const auto digit_of = [shift](const Entry& entry) { return (entry.depth >> shift) % kDigitValues; };
    std::array<std::uint64_t, kDigitValues> sums{};
    for (const Entry& entry : entries) sums[digit_of(entry)] += entry.weight;
    int digit = 0;
    for (; sums[digit] < quota; ++digit) quota -= sums[digit];
    std::erase_if(entries, [&](const Entry& entry) { return digit_of(entry) != digit; });
  }
  return entries.front().depth;
}

Token draw(std::span<const float> logits, const Tallies& tallies, const SampleRequest& sample,
           const std::uint32_t* masks) {
  std::vector<float> changed;
  if (sample.mask != kNoMask || uses_history(sample)) {
    changed.assign(logits.begin(), logits.end());
    logits = changed;
  }
  for (Token token = 0; sample.mask != kNoMask && token < std::ssize(changed); ++token) {
    if (!allows(masks + sample.mask, token)) changed[token] = kBanned;
  }
  if (uses_history(sample)) {
    for (const auto& [token, past] : tallies) {
      if (token < std::ssize(changed)) changed[token] = adjusted(changed[token], past.tally, &past.bias, sample);
    }
  }
  const Token favourite = favourite_of(logits);
  if (is_greedy(sample)) return favourite;

  Scale scale(sample, logits[favourite]);
  if (sample.top_k > 0) scale.cut_below(last_depth(logits, scale, TopK{sample.top_k}));
  if (sample.top_p < 1) scale.cut_below(last_depth(logits, scale, TopP{sample.top_p}));
  Race race(sample, favourite);
  for (Token token = 0; token < std::ssize(logits); ++token) race.enter(scale, token, logits[token]);
  return token_of(race.leader());
}

/// The log-probabilities of one row.
class LogSoftmax {
 public:
  explicit LogSoftmax(std::span<const float> logits) : logits_(logits), peak_(logits[favourite_of(logits)]) {
    double sum = 0;
    for (const float logit : logits) sum += std::exp(logit - peak_);
    log_sum_ = static_cast<float>(std::log(sum));
  }

  [[nodiscard]] Logprob of(Token token) const {
    const float own = logits_[token];
    const auto ahead = std::ranges::count_if(logits_.first(token), [own](float logit) { return logit >= own; }) +
                       std::ranges::count_if(logits_.subspan(token), [own](float logit) { return logit > own; });
    return entry(token, static_cast<int>(ahead) + 1);
  }

  [[nodiscard]] std::vector<Logprob> top(int count) const {
    if (count == 0) return {};
    std::vector<Standing> order(logits_.size());
    for (Token token = 0; token < std::ssize(order); ++token) order[token] = standing(logits_[token], token);
    std::ranges::partial_sort(order, order.begin() + count, std::greater{});
    std::vector<Logprob> entries(count);
    for (int i = 0; i < count; ++i) entries[i] = entry(token_of(order[i]), i + 1);
    return entries;
  }

 private:
  [[nodiscard]] Logprob entry(Token token, int rank) const {
    return {.token = token, .logprob = logits_[token] - peak_ - log_sum_, .rank = rank};
  }

  std::span<const float> logits_;
  float peak_;
  float log_sum_ = 0;
};

}  // namespace

Tallies tally(const History& history) {
  Tallies tallies;
  for (const auto& [token, bias] : history.logit_bias) tallies[token] = {.tally = kBiased, .bias = bias};
  for (const Token token : history.endings) tallies[token].tally |= kEnding;
  for (const Token token : history.prompt) tallies[token].tally |= kInPrompt;
  for (const Token token : history.output) tallies[token].tally = counted(tallies[token].tally);
  return tallies;
}

std::vector<Logprob> top_logprobs(std::span<const float> logits, int count) { return LogSoftmax(logits).top(count); }

Sampler::Sampler(int vocab_size, int token_count, int max_slots)
    : vocab_size_(vocab_size), token_count_(token_count), slots_(max_slots) {}

void Sampler::set_history(const History& history) { slots_[history.slot].tallies = tally(history); }

std::vector<SampleResult> Sampler::sample(const float* logits, std::size_t stride,
                                          std::span<const SampleRequest> samples, const std::uint32_t* masks) {
  std::vector<SampleResult> results(samples.size());
  parallel_for(std::ssize(samples), [&](std::int64_t i) {
    results[i] = sample_one(std::span(logits + (i * stride), vocab_size_), samples[i], masks);
  });
  return results;
}

SampleResult Sampler::sample_one(std::span<const float> logits, const SampleRequest& sample,
                                 const std::uint32_t* masks) {
  SampleResult result{.finite = all_finite(logits)};
  Token token = sample.target;
  if (token == kDraw) {
    Slot& slot = slots_[sample.slot];
    token = result.finite ? draw(logits.first(token_count_), slot.tallies, sample, masks) : 0;
    if (!sample.tentative) {
      slot.last_drawn = token;
      if (has_penalties(sample)) slot.tallies[token].tally = counted(slot.tallies[token].tally);
    }
  }
  result.logprobs.chosen.token = token;
  if (result.finite && sample.top != kNoLogprobs) {
    const LogSoftmax logprobs(logits);
    result.logprobs = {.chosen = logprobs.of(token), .top = logprobs.top(sample.top)};
  }
  return result;
}

}  // namespace halfweight::sampling
