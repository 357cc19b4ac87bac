// Continuous batching over a paged cache.
//
// Sequences start in the order that `FairQueue` gives. Each takes a slot and the pages for its whole prompt, some of
// them from the prefix cache. If there is no room, a sequence of a much larger group is preempted. A sequence whose
// prefix another is still computing waits for those pages, and lets the sequences behind it pass. A sequence that finds
// too few pages lets only much shorter ones pass (backfilling), and only into pages that it will not need.
//
// Layers with a sliding window take pages only for the window and one step, and free them as it moves (page_tables.h).
//
// A sequence also waits if the cache is unlikely to hold it and the running ones as they grow (cache_forecast.h). Their
// lengths are guessed from those of earlier outputs (output_lengths.h).
//
// When a running sequence needs a page and none is available, the youngest sequence is preempted, or else one of a
// larger group. The oldest always advances, since the cache can hold a whole context.
//
// A step first takes one token from every sequence that decodes. The rest of its token budget goes to chunked prefill:
// half to the oldest prompt, so that it is sure to end, and the remainder to the groups with the fewest prompt tokens.
//
// A GEMM takes as long for a partly filled tile of tokens as for a full one. So while more prompt tokens are likely to
// come, those that would start another tile wait for a later step, but only for a few steps in a row. Where only
// throughput counts, a few decoding sequences that would start a tile sit the step out too.
//
// With speculative decoding, a step without prompts gives its spare rows to drafts. The next step depends on how many
// draft tokens are accepted, so it cannot be submitted ahead.
//
// A constrained sequence's mask follows from its last token, but only its draw needs the mask. So its row is submitted
// ahead like any other, and the caller works out the mask while the device runs the model. The draw is made late, just
// before the next step is submitted. If the mask has not come by then, the row is computed again later.
//
// Steps run in order, so a slot or a page can be given away while a step that uses it is in flight, and a page can be
// shared as soon as the step that fills it is submitted.
#pragma once

#include <atomic>
#include <deque>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "backend/backend.h"
#include "backend/late_drawing.h"
#include "engine/checked_request.h"
#include "engine/fair_queue.h"
#include "engine/free_list.h"
#include "engine/output_lengths.h"
#include "engine/page_cache.h"
#include "engine/sequence.h"

namespace halfweight {

struct SchedulerOptions {
  /// `max_tokens` and `max_samples` must be at least `max_slots`.
  BackendOptions backend;
  /// The pages of the KV cache. They must hold `backend.max_positions` tokens.
  int pages = 0;
  CachePolicy cache;
  bool prefix_caching = false;
  /// The most that a step's prompt tokens may cost while any request decodes, or 0 for no limit. A token at position p
  /// costs 1 + p * `attention_cost`.
  int mixed_tokens = 0;
  double attention_cost = 0;
  /// A step takes the device about as long as if it were padded to a multiple of this many tokens.
  int token_multiple = 1;
  /// Whether decoding sequences may sit out a step to spare it a tile. That raises throughput, but makes streams
  /// uneven.
  bool rests_excess = false;
  /// How many steps ahead the use of the cache is forecast before a sequence starts. With 0, it starts if it fits now.
  int forecast_steps = 0;
  /// The most tokens in a request's draft. 0 switches speculative decoding off.
  int draft_tokens = 0;
  /// The `Output::error` of a request whose logits are not finite.
  std::string overflow_message;
};

class Scheduler {
 public:
  /// The back end must have allocated its cache, and must outlive the last `step`.
  Scheduler(Backend& backend, SchedulerOptions options);

  /// Queues the requests' completions as one group. Their ids count up from `first`, and must be new.
  void add(RequestId first, const CheckedRequests& requests);
  /// `remove` and `allow` ignore an unknown id. The mask must come from `checked_mask`.
  void remove(RequestId request);
  void allow(RequestId request, std::vector<std::uint32_t> mask);
  /// Submits as many steps as the back end takes, then collects the oldest.
  std::vector<Output> step();

  [[nodiscard]] bool busy() const { return !queue_.empty(); }
  /// Whether `step` can do nothing until another method has been called.
  [[nodiscard]] bool stalled() const { return stalled_; }
  /// Whether a running request waits for `allow`.
  [[nodiscard]] bool awaits_masks() const;
  struct LateDraws {
    /// The samples of the step in flight, or 0 if none of them is a late draw.
    int samples = 0;
    /// The late draws that the next `step` takes back, unless their masks come first.
    int without_mask = 0;
    /// Whether the device is still computing their logits.
    bool device_works = false;
  };
  [[nodiscard]] LateDraws late_draws() const;
  [[nodiscard]] EngineMetrics metrics() const;
  /// Whether `step` is waiting for the back end's results. Unlike the other methods, any thread may call it.
  [[nodiscard]] bool awaits_device() const { return awaits_device_.load(std::memory_order_relaxed); }

 private:
  using Entry = FairQueue::Entry;

  struct Chunk {
    Sequence* sequence;
    int count;
  };
  /// What may still be added to the step that is being scheduled.
  struct Budget {
    int tokens;
    int samples;
    double cost;
  };
  struct SampleOwner {
    RequestId request;
    int attempt;
  };

  /// Schedules and submits a step. Returns false if nothing can run, or not until a step has been collected.
  bool submit();
  /// Makes the late draws of the newest step whose masks have come, and takes back the others.
  void draw_late();
  std::vector<Output> collect();

  /// Gives the running sequences the pages that they need next, preempting some if it must. Also fills `prompts_`.
  void grow_running();
  void admit_waiting();
  /// Admits the short sequences that may pass one that found too few pages.
  void backfill(Entry& blocked);
  bool gains_by_waiting(Entry& entry);
  bool start(Entry& entry);
  /// Preempts sequences of larger groups, if it may, until this one has a slot and its pages. Returns whether it has.
  bool make_room(const Entry& entry);
  /// Whether the cache is likely to hold the running sequences and this one, for as long as this one runs.
  bool has_room_to_grow(const Entry& entry);
  /// The pages that a sequence takes within the forecast's steps, if it does not stop early.
  [[nodiscard]] int most_growth(const Sequence& sequence) const;
  [[nodiscard]] PageDemand expected_demand(const Sequence& sequence) const;
  void preempt(Entry& entry);
  void requeue(Entry& entry);

  /// Chooses the tokens of the next step, and puts them in `chunks_`.
  void schedule();
  void schedule_drafts();
  void schedule_prompts(Budget budget);
  /// Leaves the prompt tokens past a multiple of `token_multiple` to a later step, if that step is likely to fill them
  /// up.
  void round_step_down(int singles);
  /// Leaves out a few of the step's first `singles` chunks, if they would start a tile that stays mostly empty.
  void rest_excess(int singles);
  /// The largest chunk that fits, which may be empty.
  [[nodiscard]] Chunk fit(Sequence& sequence, const Budget& budget) const;
  /// Subtracts a chunk from the budget, or with a `sign` of -1 adds it back.
  void charge(Budget& budget, const Chunk& chunk, int sign = 1) const;
  [[nodiscard]] double token_cost(const Sequence& sequence) const;

  Backend* backend_;
  /// The same back end, or null if it does not draw late.
  LateDrawing* late_drawing_;
  SchedulerOptions options_;
  FreeList slots_;
  PageCache pages_;
  FairQueue queue_;
  /// For each step in flight, the owner of each of its samples.
  std::deque<std::vector<SampleOwner>> in_flight_;
  /// Whether the newest step in flight verifies drafts.
  bool verifying_ = false;
  /// Whether it has late draws that have yet to be made, and the buffers for them.
  bool has_late_draws_ = false;
  std::vector<SampleRequest> late_samples_;
  std::vector<std::uint32_t> late_masks_;
  /// How many steps in a row `round_step_down` has taken most of the prompt tokens from.
  int deferrals_ = 0;
  /// Where among the decoding sequences the next turn to rest begins.
  int next_to_rest_ = 0;
  bool stalled_ = true;
  std::atomic<bool> awaits_device_ = false;
  /// The cumulative metrics. `metrics` adds the others.
  EngineMetrics totals_;

  /// The running sequences that have more than one token to compute, oldest first.
  std::vector<Entry*> prompts_;
  /// The sum of `most_growth` over the sequences that have run in this round of scheduling.
  std::int64_t most_growth_ = 0;
  OutputLengths lengths_;
  /// The first request that was added after the scheduler last had none.
  RequestId first_since_idle_ = 0;
  /// It covers the running sequences if `has_forecast_`. Most rounds of scheduling need none.
  CacheForecast forecast_;
  bool has_forecast_ = false;
  /// The page that each of the first `prompts_indexed_` prompts computes next, by `pending_key`. The value is the least
  /// length that a sequence must have to gain by waiting for that page.
  std::unordered_map<std::uint64_t, int> pending_pages_;
  std::size_t prompts_indexed_ = 0;
  std::vector<Chunk> chunks_;
  /// The chunks that have a draft to offer, and its length.
  std::vector<std::pair<Chunk*, int>> offers_;
  Step step_;
};

}  // namespace halfweight
