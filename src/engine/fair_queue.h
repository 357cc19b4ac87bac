// The queue of sequences. It decides which waiting sequence starts next, and which running one is preempted.
//
// The sequences of one `add` call form a group. Groups of about the same size form a size class: 1, 2 to 3, 4 to 7, and
// so on. A class's load is the number of its running sequences for each of its groups, and the class with the least
// load has the next turn. Within a class the oldest few groups share the turns evenly, and a group's sequences start in
// order. So a workload of like groups is served first come, first served, which keeps few prompts in the cache at once,
// while a small group never queues behind a large one.
//
// A group is preempted only for a smaller class, and only while its own class has at least twice that class's load. So
// two groups can never preempt each other back and forth.
//
// No operation's cost depends on the number of sequences that wait.
#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "engine/sequence.h"

namespace halfweight {

class FairQueue {
 public:
  struct Group;
  /// A logical clock, which ticks at each arrival and each start.
  using Time = std::int64_t;

  struct Entry {
    Sequence sequence;
    Group* group = nullptr;
    /// Set only while the sequence runs.
    std::optional<Time> started_at;
    /// The scheduler sets these while the sequence waits: when it first found too few pages, and the page of its prompt
    /// that it last waited for another sequence to compute.
    std::optional<Time> blocked_at;
    std::size_t awaited_page = 0;
  };
  using Entries = std::list<Entry>;

  struct Group {
    Time arrival = 0;
    int size_class = 0;
    int running = 0;
    Entries waiting;
    /// The time of the group's arrival, or of its last start that left others of its sequences waiting.
    Time last_turn = 0;
    /// The sequence that `next_turn` offers next.
    Entries::iterator cursor;
    /// For the scheduler's use: the prompt tokens that its running sequences have yet to compute.
    std::int64_t backlog = 0;
  };

  /// Queues a group, which must not be empty.
  void add(std::vector<Sequence> sequences);
  /// Returns null for an unknown id.
  [[nodiscard]] Entry* find(RequestId id);
  void erase(Entry& entry);

  /// The running sequences, in the order in which they started.
  [[nodiscard]] Entries& running() { return running_; }
  [[nodiscard]] const Entries& running() const { return running_; }
  [[nodiscard]] int waiting() const { return static_cast<int>(entries_.size() - running_.size()); }
  [[nodiscard]] bool empty() const { return entries_.empty(); }
  [[nodiscard]] Time now() const { return now_; }

  /// Begins the round of turns before a step. A class leaves the round once `most_passed` of its sequences have had a
  /// turn and not started.
  void begin_round(std::int64_t step, int most_passed);
  /// The waiting sequence whose turn it is, or null. A round offers each sequence once at most.
  Entry* next_turn();
  /// These leave a group, or the size classes from `first` to `last`, out of the rest of the round.
  void skip_group(const Group& group);
  void skip_classes(int first, int last = kSizeClasses - 1);

  /// Marks as running the sequence that `next_turn` offered.
  void start(Entry& entry);
  /// Moves a sequence to the front of its group's queue, if it runs. Within a round, follow it with `hold_back`.
  void requeue(Entry& entry);

  /// Returns the running sequence to preempt for `claimant`, or null. The victim's group keeps at least one running
  /// sequence and `pages_kept` pages.
  [[nodiscard]] Entry* victim_for(const Entry& claimant, int pages_kept);
  /// Keeps a class that was just preempted from growing for some steps. The room then stays free for the next small
  /// request, which would otherwise preempt the same sequence again.
  void hold_back(int size_class);

 private:
  static constexpr int kSizeClasses = 64;

  struct SizeClass {
    [[nodiscard]] double load(int more_running = 0) const {
      return static_cast<double>(running + more_running) / groups;
    }

    int groups = 0;
    int running = 0;
    Time last_turn = 0;
    /// The groups that have waiting sequences, by arrival.
    std::map<Time, Group*> queued;
    /// `hold_back` caps the class at this many running sequences, until that step.
    int most_running = 0;
    std::int64_t held_until_step = 0;

    /// For this round: the groups that share the turns, the next to join them, and how many more turns may go unused.
    std::vector<Group*> sharers;
    std::map<Time, Group*>::iterator next_sharer;
    int passes_left = 0;
  };

  /// Refills the class's `sharers`, and returns whether the class can take another turn in this round.
  bool prepare_turn(SizeClass& size_class) const;

  std::unordered_map<RequestId, Entries::iterator> entries_;
  std::unordered_map<Time, Group> groups_;
  std::array<SizeClass, kSizeClasses> classes_;
  Entries running_;
  Time now_ = 0;

  /// The step that this round prepares, and the classes that are still in the round.
  std::int64_t step_ = 0;
  std::vector<int> open_classes_;
};

}  // namespace halfweight
