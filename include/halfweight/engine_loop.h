#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "halfweight/engine.h"

namespace halfweight {

/// An engine that steps on a thread of its own, for servers. Any thread may call any method, and only `close` waits for
/// the device. A method without a comment works as the method of that name in `Engine` does.
///
/// A forked child does not inherit the thread. There, the loop has a `failure`, and closing it does nothing.
class EngineLoop {
 public:
  explicit EngineLoop(const ModelSource& source, const EngineOptions& options = {}, int token_count = 0,
                      const Progress& progress = {});
  /// For the library's own use.
  explicit EngineLoop(LoadedModel&& model);
  EngineLoop(const EngineLoop&) = delete;
  EngineLoop(EngineLoop&&) = delete;
  EngineLoop& operator=(const EngineLoop&) = delete;
  EngineLoop& operator=(EngineLoop&&) = delete;
  ~EngineLoop();

  [[nodiscard]] const EngineInfo& info() const;
  /// Returns the state after the last step, except that `waiting` counts a request as soon as it is added.
  [[nodiscard]] EngineMetrics metrics() const;
  /// Why the loop has stopped, if it has: the device failed, a step is stuck, or `close` was called. Every unfinished
  /// request has then ended with `FinishReason::kError`, and `add` throws `EngineDead`.
  [[nodiscard]] std::optional<std::string> failure() const;

  RequestId add(std::span<const Request> requests);
  /// Output that the request produced before the abort may still come from the next `take`.
  void abort(RequestId request);
  void allow(RequestId request, std::span<const std::uint32_t> mask);

  /// A file descriptor that is readable while `take` has something. Poll it, but do not read or close it.
  [[nodiscard]] int descriptor() const;
  /// Returns what is new since the last call, in one `Output` for each request. It does not wait.
  ///
  /// `limit` bounds the work of a reader that has fallen behind. It counts outputs, tokens and log-probabilities, and
  /// is exceeded by one token and its log-probabilities at most. The rest stays for later calls. Each `add` call's
  /// requests have one turn together, so a short reply does not wait for the backlog of a large group.
  std::vector<Output> take(std::size_t limit = SIZE_MAX);

  /// Stops the loop after the step in progress, and frees the device. If that step gets stuck, it returns without
  /// freeing the device.
  void close();

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace halfweight
