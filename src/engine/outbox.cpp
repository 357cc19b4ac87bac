#include "engine/outbox.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <iterator>
#include <span>
#include <system_error>
#include <utility>

#include "engine/outputs.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

/// A `take` with a limit serves at least this many requests, if it can. More would cut outputs into pieces so small
/// that the reader would fall further behind.
constexpr std::size_t kFewestTurns = 8;

template <typename T>
std::vector<T> move_range(std::vector<T>& values, std::size_t first, std::size_t last) {
  if (values.empty()) return {};
  const std::span<T> range = std::span(values).subspan(first, last - first);
  return {std::make_move_iterator(range.begin()), std::make_move_iterator(range.end())};
}

}  // namespace

std::pair<Output, std::size_t> Outbox::Unread::take(std::size_t room) {
  const std::size_t first_position = prompt_positions_taken;
  const std::size_t first_token = tokens_taken;
  std::size_t size = 1;
  const auto has_room = [&] { return size == 1 || size < room; };
  for (; prompt_positions_taken < output.prompt_logprobs.size() && has_room(); ++prompt_positions_taken) {
    size += 1 + output.prompt_logprobs[prompt_positions_taken].top.size();
  }
  for (; tokens_taken < output.tokens.size() && has_room(); ++tokens_taken) {
    size += output.logprobs.empty() ? 1 : 2 + output.logprobs[tokens_taken].top.size();
  }
  Output piece{.request = output.request,
               .tokens = move_range(output.tokens, first_token, tokens_taken),
               .logprobs = move_range(output.logprobs, first_token, tokens_taken),
               .prompt_logprobs = move_range(output.prompt_logprobs, first_position, prompt_positions_taken),
               .cached_tokens = output.cached_tokens};
  if (is_taken()) {
    piece.finish_reason = output.finish_reason;
    piece.error = std::move(output.error);
  }
  return {std::move(piece), size};
}

bool Outbox::Unread::is_taken() const {
  return prompt_positions_taken == output.prompt_logprobs.size() && tokens_taken == output.tokens.size();
}

Outbox::Outbox() : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (descriptor_ < 0) {
    throw Error("cannot open the engine's event descriptor (" + std::generic_category().message(errno) +
                "); close some files, or raise ulimit -n");
  }
}

Outbox::~Outbox() { close(descriptor_); }

void Outbox::put(RequestId group, Output output) {
  if (unread_.empty()) eventfd_write(descriptor_, 1);
  const RequestId request = output.request;
  if (const auto unread = unread_.find(request); unread != unread_.end()) {
    extend(unread->second.output, std::move(output));
  } else {
    unread_.emplace(request, Unread{.group = group, .output = std::move(output)});
    enqueue(group, request);
  }
}

std::vector<Output> Outbox::take(std::size_t limit) {
  limit = std::max<std::size_t>(limit, 1);
  const std::size_t share = limit / std::clamp<std::size_t>(unread_.size(), 1, kFewestTurns);
  std::vector<Output> taken;
  while (!turns_.empty() && limit > 0) {
    const auto unread = unread_.find(dequeue());
    auto [piece, size] = unread->second.take(std::min(share, limit));
    limit -= std::min(size, limit);
    taken.push_back(std::move(piece));
    if (unread->second.is_taken()) unread_.erase(unread);
  }
  // Unread output is queued again only now, so that no request appears twice in one call.
  for (const Output& piece : taken) {
    if (const auto rest = unread_.find(piece.request); rest != unread_.end()) enqueue(rest->second.group, rest->first);
  }
  if (eventfd_t count = 0; unread_.empty()) eventfd_read(descriptor_, &count);
  return taken;
}

void Outbox::enqueue(RequestId group, RequestId request) {
  std::list<RequestId>& queue = queues_[group];
  if (queue.empty()) turns_.push_back(group);
  queue.push_back(request);
}

RequestId Outbox::dequeue() {
  const auto queue = queues_.find(turns_.front());
  const RequestId request = queue->second.front();
  queue->second.pop_front();
  if (queue->second.empty()) {
    queues_.erase(queue);
    turns_.pop_front();
  } else {
    turns_.splice(turns_.end(), turns_, turns_.begin());
  }
  return request;
}

}  // namespace halfweight
