#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "halfweight/request.h"

namespace halfweight {

/// As `SampleRequest::target`, this asks for a token to be drawn.
inline constexpr Token kDraw = -1;
/// As `SampleRequest::top`, this asks for no log-probabilities.
inline constexpr int kNoLogprobs = -1;
/// As `SampleRequest::mask`, this allows every token.
inline constexpr int kNoMask = -1;

/// Bit t % 32 of a mask's word t / 32 allows token t.
inline constexpr int kMaskWordBits = 32;
constexpr int mask_words(int token_count) { return (token_count + kMaskWordBits - 1) / kMaskWordBits; }

/// A sample is what a step asks of one row of logits: to draw a token, or to score a given one.
/// Plain data, so that it can be copied to a device.
struct SampleRequest {
  /// The index, among the step's tokens, of the one whose logits are used.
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
  /// Whether the `endings` of the slot's history are banned, as they are until `min_tokens` is reached.
  bool bars_endings = false;
  /// Whether the draw verifies a draft. It may then be discarded, so it does not change the slot's state.
  bool tentative = false;
  /// The index in `Step::masks` of the first word of this sample's mask, or `kNoMask`.
  int mask = kNoMask;
};

/// The result of a `SampleRequest`. Without log-probabilities only `logprobs.chosen.token` is set.
struct SampleResult {
  PositionLogprobs logprobs;
  /// False if a logit was NaN or infinite. The token is then a valid id with no meaning.
  bool finite = true;
};

/// Sets up a slot for a request that uses penalties, biases or `min_tokens`. The tokens that the slot draws afterwards
/// are added to its history.
struct History {
  int slot = 0;
  std::vector<Token> prompt;
  std::vector<Token> output;
  std::vector<std::pair<Token, float>> logit_bias;
  /// The tokens that would end the output. A sample that bans them must leave some other token to draw.
  std::vector<Token> endings;
};

}  // namespace halfweight
