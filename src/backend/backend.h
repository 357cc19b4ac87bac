// What serving asks of a device. calibration.h and profiling.h have what pruning and the benchmarks ask.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/interface.h"
#include "halfweight/stats.h"
#include "sampling/sample.h"

namespace halfweight {

/// Tokens in one page of the KV cache.
inline constexpr int kPageTokens = 16;
/// As an entry of `Step::tokens`: the token that the segment's slot drew last, which the host may not have seen yet.
inline constexpr Token kLastDrawn = -1;

/// One request's consecutive tokens in a step.
struct Segment {
  int slot = 0;
  /// The position of the first of them; all earlier ones are in the cache, or will be once the last step has run.
  int position = 0;
  int count = 0;
  /// The request's cache pages, enough for `position + count` tokens. Valid during the call that takes the step.
  /// Those that earlier steps filled may be other segments' too.
  std::span<const int> pages;
};

struct Step {
  /// The segments of one token come first.
  std::vector<Segment> segments;
  /// The segments' tokens, joined.
  std::vector<Token> tokens;
  /// By rising row. May be empty.
  std::vector<SampleRequest> samples;
  /// Applied before the samples.
  std::vector<History> histories;
  /// The samples' masks, joined. Each has `mask_words(token_count)` words, and allows a token below that count.
  std::vector<std::uint32_t> masks;
  /// Whether it only decodes, with a draft after the first token of each longer segment. A later step may take the
  /// draft's positions again.
  bool verifies = false;
  /// Whether `Backend::logits` is wanted after this step.
  bool keeps_logits = false;
};

struct BackendOptions {
  /// Bounds the slots, and so a step's segments.
  int max_slots = 0;
  /// Bounds a step's tokens.
  int max_tokens = 0;
  /// Bounds a step's samples; at least `max_slots`.
  int max_samples = 0;
  /// Bounds a request's length.
  int max_positions = 0;
  /// Ids from here on are never drawn.
  int token_count = 0;
  /// Bounds the tokens of a step that verifies; at most `max_tokens` and `max_samples`.
  int max_verified_tokens = 0;
};

struct Footprint {
  std::int64_t weight_bytes = 0;
  /// The weights that every step reads: all but the tables.
  std::int64_t step_weight_bytes = 0;
  /// One page of the cache, over all layers.
  std::int64_t page_bytes = 0;
  /// For each matrix of the plan, its part of `step_weight_bytes`. The norms are the rest.
  std::vector<std::int64_t> matrix_bytes;
};

/// Executes a whole model's plan on one device. It holds the weights in its own layout and needs their source no
/// longer.
class Backend : public Interface {
 public:
  [[nodiscard]] virtual std::string device_name() const = 0;
  /// Sentences for the user about what makes the back end slower on this machine than it could be, each with its cause.
  [[nodiscard]] virtual std::vector<std::string> notices() const { return {}; }
  [[nodiscard]] virtual Footprint footprint() const = 0;
  /// The device memory that is left for the cache.
  [[nodiscard]] virtual std::int64_t free_bytes() const = 0;
  /// Call once, before the first step.
  virtual void allocate_cache(int pages) = 0;

  /// How many steps may be submitted and not yet collected: 2 where the host can work ahead, else 1.
  [[nodiscard]] virtual int pipeline_depth() const = 0;
  /// Starts a step. Steps run in order.
  virtual void submit(const Step& step) = 0;
  /// Waits for the oldest step and returns a result for each of its samples.
  virtual std::vector<SampleResult> collect() = 0;
  /// The logits of the step that was collected last, if it kept them: a row of the vocabulary's size for each sample,
  /// in the host's memory. They are valid until the next step is submitted.
  [[nodiscard]] virtual std::span<const float> logits() const { return {}; }
  /// Waits for the steps that were submitted, and counts them too.
  [[nodiscard]] virtual EngineStats stats() const { return {}; }
};

}  // namespace halfweight
