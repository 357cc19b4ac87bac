#pragma once

#include <cstddef>
#include <list>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/interface.h"
#include "halfweight/request.h"

namespace halfweight {

/// Outputs that wait for their reader, with a descriptor that is readable while there are any. The outputs of one
/// request are merged, so a reader that falls behind has less to do for each token. The caller must hold a lock.
///
/// When the reader takes only a part, the groups of requests take turns, and so do the requests within a group. A short
/// reply thus waits for one piece of each other group, however many requests that group has.
class Outbox : Immovable {
 public:
  Outbox();
  ~Outbox();

  [[nodiscard]] int descriptor() const { return descriptor_; }

  /// `group` is the id of the first request of the output's group.
  void put(RequestId group, Output output);
  /// Implements `EngineLoop::take`.
  std::vector<Output> take(std::size_t limit);

 private:
  /// An output whose first positions may have been taken. Those are not erased, since that would move all the others.
  struct Unread {
    /// Takes positions until they use up `room`, and at least one if there is any. Returns them and their size.
    std::pair<Output, std::size_t> take(std::size_t room);
    [[nodiscard]] bool is_taken() const;

    RequestId group = 0;
    Output output;
    std::size_t prompt_positions_taken = 0;
    std::size_t tokens_taken = 0;
  };

  void enqueue(RequestId group, RequestId request);
  /// Takes the request whose turn it is out of the queues.
  RequestId dequeue();

  int descriptor_;
  std::unordered_map<RequestId, Unread> unread_;
  /// The queue of each group that has unread output, and the order of those groups' turns.
  std::unordered_map<RequestId, std::list<RequestId>> queues_;
  std::list<RequestId> turns_;
};

}  // namespace halfweight
