#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "halfweight/request.h"

namespace halfweight {

/// As a `SampleRequest::target`: draw a token.
inline constexpr Token kDraw = -1;
/// As a `SampleRequest::top`: no log-probabilities.
inline constexpr int kNoLogprobs = -1;
/// As a `SampleRequest::mask`: every token is allowed.
inline constexpr int kNoMask = -1;

/// Bit t % 32 of a mask's word t / 32 allows token t.
inline constexpr int kMaskWordBits = 32;
constexpr int mask_words(int token_count) { return (token_count + kMaskWordBits - 1) / kMaskWordBits; }

/// A sample is what a step asks of one row of logits: to draw a token, or to score a given one.
/// Plain data, so that it can be copied to a device.
struct SampleRequest {
  /// Which of the step's tokens.
  int row = 0;
  /// The request's slot: it holds the token last drawn and the history that penalties count.
  int slot = 0;
  /// The token to score, or `kDraw`.
  Token target = kDraw;
  /// How many of the likeliest tokens to list, at most the vocabulary's size; or `kNoLogprobs`.
  int top = kNoLogprobs;

  /// The draw depends on the logits, the seed and the position alone.
  std::uint64_t seed = 0;
  int position = 0;
  float temperature = 0;
  /// 0 keeps every token.
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  float repetition_penalty = 1;
  /// Whether the slot's history has a `logit_bias`.
  bool biased = false;
  /// Whether the `endings` of the slot's history cannot be drawn.
  bool bars_endings = false;
  /// The draw may be discarded, so it leaves the slot as it is.
  bool tentative = false;
  /// Where the mask of the tokens that may be drawn starts among the step's, in words; or `kNoMask`.
  int mask = kNoMask;
};

/// The result of a `SampleRequest`. Without log-probabilities only `logprobs.chosen.token` is set.
struct SampleResult {
  PositionLogprobs logprobs;
  /// False if a logit was NaN or infinite. The token is then a valid id with no meaning.
  bool finite = true;
};

/// Gives a slot to a request that uses penalties, biases or `min_tokens`. The tokens that the slot draws afterwards
/// join its history.
struct History {
  int slot = 0;
  std::vector<Token> prompt;
  std::vector<Token> output;
  std::vector<std::pair<Token, float>> logit_bias;
  /// The tokens that would end the output too early. A sample that bars them leaves some other token to draw.
  std::vector<Token> endings;
};

}  // namespace halfweight
