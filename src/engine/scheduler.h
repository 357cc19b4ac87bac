// Continuous batching over a paged cache, first come, first served.
//
// A step advances every running request, oldest first, and fills its remaining room from the queue. A request starts
// with the pages for its whole prompt, and none starts behind a prompt that is cut short; so only the youngest can be
// in the middle of its prompt, and decoding never waits for one. When a request needs a page and none is free, the
// youngest goes back to the queue and is computed again later. The oldest always advances, since the cache holds a
// whole context.
//
// Steps run in order, so a slot or a page can be given away while a step that uses it is in flight.
#pragma once

#include <deque>
#include <string>
#include <unordered_map>
#include <vector>

#include "backend/backend.h"
#include "engine/pool.h"
#include "engine/sequence.h"

namespace halfweight {

struct SchedulerOptions {
  /// Its bounds on tokens and on queries are at least that on slots.
  BackendOptions backend;
  /// Enough for `backend.max_positions` tokens.
  int pages = 0;
  std::vector<Token> eos_token_ids;
  /// The `Output::error` of a request whose logits are not finite.
  std::string overflow_message;
};

class Scheduler {
 public:
  /// The back end has its cache, and outlives the scheduler.
  Scheduler(Backend& backend, SchedulerOptions options);

  /// `params` come from `checked_request`, and have a seed.
  RequestId add(std::vector<Token> prompt, SamplingParams params);
  /// Ignores an unknown id.
  void remove(RequestId request);
  [[nodiscard]] bool busy() const { return !sequences_.empty(); }
  /// Submits as many steps as the back end takes, then collects the oldest.
  std::vector<Output> step();

  [[nodiscard]] int free_pages() const { return pages_.available(); }

 private:
  struct Chunk {
    Sequence* sequence;
    int count;
  };
  /// What is left of the step that is being planned.
  struct Room {
    int tokens;
    int queries;
  };

  /// False if there is nothing to run.
  bool submit();
  std::vector<Output> collect();

  void plan_running(Room& room);
  void plan_waiting(Room& room);
  void plan(Sequence& sequence, Room& room);
  void preempt_youngest();

  Backend* backend_;
  SchedulerOptions options_;
  Pool slots_;
  Pool pages_;
  RequestId next_id_ = 0;
  std::unordered_map<RequestId, Sequence> sequences_;
  /// Both oldest first.
  std::vector<Sequence*> running_;
  std::deque<Sequence*> waiting_;
  /// For each step in flight, the request of each query.
  std::deque<std::vector<RequestId>> in_flight_;

  /// The step that is being planned. Kept for their capacity.
  std::vector<Chunk> chunks_;
  Step step_;
};

}  // namespace halfweight
