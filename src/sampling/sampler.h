#pragma once

#include <cstddef>
#include <span>
#include <unordered_map>
#include <vector>

#include "sampling/rules.h"
#include "sampling/sample.h"

namespace halfweight::sampling {

struct TokenHistory {
  Tally tally = 0;
  float bias = 0;
};

/// Has an entry for each token that a `History` mentions.
using Tallies = std::unordered_map<Token, TokenHistory>;

Tallies tally(const History& history);

/// The `count` likeliest tokens of a row of finite logits, likeliest first.
std::vector<Logprob> top_logprobs(std::span<const float> logits, int count);

/// Samples on the host. It keeps each slot's history and the token that the slot drew last.
class Sampler {
 public:
  /// Only ids below `token_count` are drawn. It lies in [1, `vocab_size`].
  Sampler(int vocab_size, int token_count, int max_slots);

  void set_history(const History& history);
  [[nodiscard]] Token last_drawn(int slot) const { return slots_[slot].last_drawn; }

  /// Sample i uses the logits at `logits + i * stride`, whatever its `row` is. A slot may have one draw, or any number
  /// of tentative ones. `masks` is `Step::masks`. The work is spread over all threads.
  std::vector<SampleResult> sample(const float* logits, std::size_t stride, std::span<const SampleRequest> samples,
                                   const std::uint32_t* masks = nullptr);

 private:
  struct Slot {
    Tallies tallies;
    Token last_drawn = 0;
  };

  SampleResult sample_one(std::span<const float> logits, const SampleRequest& sample, const std::uint32_t* masks);

  int vocab_size_;
  int token_count_;
  std::vector<Slot> slots_;
};

}  // namespace halfweight::sampling
