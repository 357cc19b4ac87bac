// The interface through which the engine runs a model on a device. See also calibration.h and profiling.h.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/interface.h"
#include "halfweight/options.h"
#include "halfweight/stats.h"
#include "sampling/sample.h"

namespace halfweight {

/// Tokens in one page of the KV cache.
inline constexpr int kPageTokens = 16;
/// In `Step::tokens`, this stands for the token that the segment's slot drew last, which the host may not know yet.
inline constexpr Token kLastDrawn = -1;

/// One request's consecutive tokens in a step. Its slot indexes the state that the device keeps for a running request.
struct Segment {
  int slot = 0;
  /// The position of the first token. All earlier ones are in the cache, or will be once the previous step has run.
  int position = 0;
  int count = 0;
  /// The request's cache pages, enough for `position + count` tokens. The span is valid only during the call that takes
  /// the step. Pages that earlier steps filled may be shared with other segments. This is the page table of the first
  /// of the `CacheGroups`.
  std::span<const int> pages;
  /// The page tables of the other groups. Every table is indexed by position / `kPageTokens`. In a windowed group, only
  /// the pages from the start of the first token's window on, rounded down to `kWindowAlignment`, are the request's.
  /// The earlier entries are pages of the cache that may hold anything, NaN included.
  std::span<const std::vector<int>> more_pages;

  [[nodiscard]] std::span<const int> table(int group) const { return group == 0 ? pages : more_pages[group - 1]; }
};

struct Step {
  /// The segments of one token come first.
  std::vector<Segment> segments;
  /// The tokens of all segments, in order. Each is a row of the step's activations.
  std::vector<Token> tokens;
  /// The rows to sample from, in rising order. There may be none.
  std::vector<SampleRequest> samples;
  /// These replace their slots' histories before any sample is taken.
  std::vector<History> histories;
  /// The samples' masks, concatenated. Each has `mask_words(token_count)` words, and allows at least one token.
  std::vector<std::uint32_t> masks;
  /// Whether the step verifies drafts. It then has no prompt: each segment is one token, perhaps followed by its draft.
  /// A later step may write the positions of a rejected draft again.
  bool verifies = false;
  /// Whether `Backend::logits` will be called after this step.
  bool keeps_logits = false;
};

struct BackendOptions {
  /// The number of slots, which is also the most segments in a step.
  int max_slots = 0;
  /// The most tokens in a step.
  int max_tokens = 0;
  /// The most samples in a step. It is at least `max_slots`.
  int max_samples = 0;
  /// The most tokens in a request.
  int max_positions = 0;
  /// Only token ids below this are drawn.
  int token_count = 0;
  /// The most tokens in a step that verifies drafts. It is at most `max_tokens` and `max_samples`.
  int max_verified_tokens = 0;
  /// What was asked for. A device without FP8 GEMMs refuses `kFp8`, and ignores the marks that `kAuto` put in the plan.
  Activations activations = Activations::kAuto;
  /// Whether layers with a sliding window have page tables of their own. See cache_groups.h.
  bool frees_windows = false;
};

struct Footprint {
  std::int64_t weight_bytes = 0;
  /// The size of the weights that every step reads: all but the embedding tables.
  std::int64_t step_weight_bytes = 0;
  /// The size of one page of the KV cache, over the layers of one of the `CacheGroups`.
  std::int64_t page_bytes = 0;
  /// For each matrix of the plan, its part of `step_weight_bytes`. The norms are the rest.
  std::vector<std::int64_t> matrix_bytes;
};

/// Executes a whole model's plan on one device. It copies the weights into its own layout when it is built.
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
