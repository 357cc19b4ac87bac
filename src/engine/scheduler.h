// Continuous batching over a paged cache.
//
// Sequences start in the order that `FairQueue` gives, each with a slot and the pages for its whole prompt, some of
// them borrowed from the prefix cache. If there is no room, a much larger group gives way. A sequence that needs a page
// that another is about to compute lets those behind it pass, and borrows the page later. One that finds too few pages
// lets only much shorter ones pass, and only into pages that it will not need.
//
// When a running sequence needs a page and none is available, the youngest goes back to the queue, or one that gives
// way to it. The oldest always advances, since the cache holds a whole context.
//
// A step first takes one token of every sequence that decodes. The rest of its room goes to prompts: half to the
// oldest, so that it ends, and the remainder to the group with the least to compute, so that it need not wait for the
// others.
//
// With speculation, a step without prompts gives its spare rows to drafts. The next step starts where they prove right,
// so it is not submitted ahead.
//
// Steps run in order, so a slot or a page can be given away while a step that uses it is in flight, and a page can be
// lent as soon as the step that fills it is submitted.
#pragma once

#include <atomic>
#include <deque>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "backend/backend.h"
#include "engine/checked_request.h"
#include "engine/fair_queue.h"
#include "engine/page_cache.h"
#include "engine/pool.h"
#include "engine/sequence.h"

namespace halfweight {

struct SchedulerOptions {
  /// Its bounds on tokens and on samples are at least that on slots.
  BackendOptions backend;
  /// Enough for `backend.max_positions` tokens.
  int pages = 0;
  bool prefix_caching = false;
  /// Bounds the cost of a step's prompt tokens while a request decodes, unless it is 0. A token at position p costs
  /// 1 + p * `attention_cost`.
  int mixed_tokens = 0;
  double attention_cost = 0;
  /// Bounds a request's draft. 0 is no speculation.
  int draft_tokens = 0;
  /// The `Output::error` of a request whose logits are not finite.
  std::string overflow_message;
};

class Scheduler {
 public:
  /// The back end has its cache, and outlives the last `step`.
  Scheduler(Backend& backend, SchedulerOptions options);

  /// Queues the requests' completions as one group, with consecutive ids that are new.
  void add(RequestId first, const CheckedRequests& requests);
  /// These two ignore an unknown id. The mask comes from `checked_mask`.
  void remove(RequestId request);
  void allow(RequestId request, std::vector<std::uint32_t> mask);
  /// Submits as many steps as the back end takes, then collects the oldest.
  std::vector<Output> step();

  [[nodiscard]] bool busy() const { return !queue_.empty(); }
  /// Whether `step` can do nothing until another method has been called.
  [[nodiscard]] bool stalled() const { return stalled_; }
  /// Whether a running request waits for `allow`.
  [[nodiscard]] bool awaits_masks() const;
  [[nodiscard]] EngineMetrics metrics() const;
  /// Whether `step` is waiting for the back end's results. Unlike the other methods, any thread may call it.
  [[nodiscard]] bool awaits_device() const { return awaits_device_.load(std::memory_order_relaxed); }

 private:
  using Entry = FairQueue::Entry;

  struct Chunk {
    Sequence* sequence;
    int count;
  };
  /// What is left of the step that is being planned.
  struct Room {
    int tokens;
    int samples;
    double cost;
  };
  /// The request, and its attempt, that a sample belongs to.
  struct Asker {
    RequestId request;
    int attempt;
  };

  /// False if there is nothing to run, or not until a step has been collected.
  bool submit();
  std::vector<Output> collect();

  /// Gives the running requests their pages, then starts waiting ones. Fills `prompts_` on the way.
  void grow_running();
  void admit_waiting();
  /// Admits the short sequences that may pass one that found too few pages.
  void backfill(Entry& blocked);
  bool gains_by_waiting(Entry& entry);
  bool start(Entry& entry);
  /// Whether the sequence, which has borrowed what it can, has a slot and its pages once others have given way.
  bool make_room(const Entry& entry);
  void preempt(Entry& entry);
  void requeue(Entry& entry);

  /// Fills `chunks_`.
  void plan();
  void plan_drafts();
  void plan_prompts(Room room);
  /// The largest chunk that fits, which may be empty.
  [[nodiscard]] Chunk fit(Sequence& sequence, const Room& room) const;
  /// Takes a chunk's needs from `room`, or with `sign` -1 returns them.
  void charge(Room& room, const Chunk& chunk, int sign = 1) const;
  [[nodiscard]] double token_cost(const Sequence& sequence) const;

  Backend* backend_;
  SchedulerOptions options_;
  Pool slots_;
  PageCache pages_;
  FairQueue queue_;
  /// For each step in flight, one for each sample.
  std::deque<std::vector<Asker>> in_flight_;
  /// Whether the last of them verifies.
  bool verifying_ = false;
  bool stalled_ = true;
  std::atomic<bool> awaits_device_ = false;
  /// Only the counts that grow.
  EngineMetrics totals_;

  /// The step that is being planned. `prompts_` are the requests that can compute more than one token, oldest first.
  std::vector<Entry*> prompts_;
  /// The pages that the first `prompts_indexed_` of them compute next, by `pending_key`. Each has the least length that
  /// a sequence must have for a wait to be shorter than its own prompt.
  std::unordered_map<std::uint64_t, int> pending_pages_;
  std::size_t prompts_indexed_ = 0;
  std::vector<Chunk> chunks_;
  /// The chunks that have a draft to offer, and its length.
  std::vector<std::pair<Chunk*, int>> offers_;
  Step step_;
};

}  // namespace halfweight
