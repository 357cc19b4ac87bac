#include "engine/scheduler.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/portable.h"

namespace halfweight {

Scheduler::Scheduler(Backend& backend, SchedulerOptions options)
    : backend_(&backend), options_(std::move(options)), slots_(options_.backend.max_slots), pages_(options_.pages) {}

void Scheduler::add(RequestId request, std::vector<Token> prompt, SamplingParams params) {
  Sequence sequence(request, std::move(prompt), std::move(params), options_.backend.max_positions,
                    options_.prefix_caching);
  waiting_.push_back(&sequences_.emplace(request, std::move(sequence)).first->second);
  stalled_ = false;
}

void Scheduler::remove(RequestId request) {
  const auto entry = sequences_.find(request);
  if (entry == sequences_.end()) return;
  Sequence* sequence = &entry->second;
  sequence->release(slots_, pages_);
  if (std::erase(running_, sequence) == 0) waiting_.erase(std::ranges::find(waiting_, sequence));
  sequences_.erase(entry);
  stalled_ = false;
}

void Scheduler::allow(RequestId request, std::vector<std::uint32_t> mask) {
  if (const auto entry = sequences_.find(request); entry != sequences_.end()) entry->second.allow(std::move(mask));
  stalled_ = false;
}

std::vector<Output> Scheduler::step() {
  while (std::ssize(in_flight_) < backend_->pipeline_depth() && submit()) {
  }
  stalled_ = in_flight_.empty();
  if (stalled_) return {};
  std::vector<Output> outputs = collect();
  // The device has been idle since the draft, and need not wait for the caller too.
  if (in_flight_.empty() && std::exchange(verifying_, false) && backend_->pipeline_depth() > 1) submit();
  return outputs;
}

bool Scheduler::awaits_masks() const { return std::ranges::any_of(running_, &Sequence::awaits_mask); }

EngineMetrics Scheduler::metrics() const {
  EngineMetrics metrics = totals_;
  metrics.waiting = static_cast<int>(waiting_.size());
  metrics.running = static_cast<int>(running_.size());
  metrics.total_pages = options_.pages;
  metrics.used_pages = options_.pages - pages_.available();
  metrics.cached_pages = pages_.idle();
  return metrics;
}

bool Scheduler::submit() {
  if (verifying_) return false;
  grow_running();
  admit_waiting();
  plan();
  if (chunks_.empty()) return false;

  step_.segments.clear();
  step_.tokens.clear();
  step_.queries.clear();
  step_.histories.clear();
  step_.masks.clear();
  step_.verifies = verifying_;
  std::vector<Asker> askers;
  askers.reserve(chunks_.size());
  for (const bool single : {true, false}) {
    for (const auto& [sequence, count] : chunks_) {
      if ((count == 1) != single) continue;
      sequence->advance(count, step_);
      sequence->publish(pages_);
      askers.resize(step_.queries.size(), {.request = sequence->id(), .attempt = sequence->attempt()});
    }
  }
  backend_->submit(step_);
  in_flight_.push_back(std::move(askers));
  ++totals_.steps;
  return true;
}

void Scheduler::grow_running() {
  prompts_.clear();
  for (std::size_t i = 0; i < running_.size(); ++i) {  // NOLINT(modernize-loop-convert): preemption shortens it.
    Sequence& sequence = *running_[i];
    while (sequence.missing_pages() > pages_.available()) {
      requeue(*running_.back());
      ++totals_.preemptions;
      if (i == running_.size()) return;
    }
    sequence.take_pages(pages_);
    if (sequence.ready() && sequence.backlog() > 1) prompts_.push_back(&sequence);
  }
}

void Scheduler::admit_waiting() {
  // The bound on those that are passed keeps a step's planning short, however long the queue is.
  int passed = 0;
  while (passed < std::ssize(waiting_) && passed < options_.backend.max_slots && slots_.available() > 0) {
    Sequence& sequence = *waiting_[passed];
    if (gains_by_waiting(sequence)) {
      ++passed;
    } else if (start(sequence)) {
      waiting_.erase(waiting_.begin() + passed);
    } else {
      return;
    }
  }
}

bool Scheduler::gains_by_waiting(const Sequence& sequence) const {
  return std::ranges::any_of(prompts_, [&](const Sequence* other) {
    const bool goes_first = other == prompts_.front() || other->backlog() <= sequence.length();
    return goes_first && sequence.needs_next_page_of(*other);
  });
}

bool Scheduler::start(Sequence& sequence) {
  if (sequence.awaits_draw()) return false;
  sequence.borrow_pages(pages_);
  // A spare page for each running request makes it unlikely that the newcomer is preempted at once.
  if (sequence.missing_pages() + std::ssize(running_) > pages_.available()) {
    sequence.release(slots_, pages_);
    return false;
  }
  if (!sequence.has_started()) {
    totals_.prompt_tokens += sequence.length();
    totals_.cached_prompt_tokens += sequence.position();
  }
  sequence.start(slots_);
  sequence.take_pages(pages_);
  running_.push_back(&sequence);
  if (sequence.ready() && sequence.backlog() > 1) prompts_.push_back(&sequence);
  return true;
}

void Scheduler::requeue(Sequence& sequence) {
  sequence.release(slots_, pages_);
  if (std::erase(running_, &sequence) > 0) waiting_.push_front(&sequence);
}

void Scheduler::plan() {
  chunks_.clear();
  for (Sequence* sequence : running_) {
    if (sequence->ready() && sequence->backlog() == 1) chunks_.push_back({.sequence = sequence, .count = 1});
  }
  if (prompts_.empty()) return plan_drafts();
  const bool paced = options_.mixed_tokens > 0 && std::ranges::any_of(running_, &Sequence::has_drawn);
  const int singles = static_cast<int>(chunks_.size());
  plan_prompts({.tokens = options_.backend.max_tokens - singles,
                .queries = options_.backend.max_queries - singles,
                .cost = paced ? options_.mixed_tokens : std::numeric_limits<double>::infinity()});
}

void Scheduler::plan_drafts() {
  int room = options_.backend.max_verified_tokens - static_cast<int>(chunks_.size());
  if (room <= 0) return;
  offers_.clear();
  for (Chunk& chunk : chunks_) {
    const int length = std::min(chunk.sequence->find_draft(), options_.draft_tokens);
    if (length > 0) offers_.emplace_back(&chunk, length);
  }
  auto sharers = static_cast<int>(offers_.size());
  for (const auto& [chunk, length] : offers_) {
    Sequence& sequence = *chunk->sequence;
    sequence.draft(std::min(length, ceil_div(room, sharers--)), pages_);
    chunk->count += sequence.drafted();
    room -= sequence.drafted();
    verifying_ = verifying_ || sequence.drafted() > 0;
  }
}

void Scheduler::plan_prompts(Room room) {
  Sequence& oldest = *prompts_.front();
  Chunk reserved =
      fit(oldest, {.tokens = ceil_div(room.tokens, 2), .queries = ceil_div(room.queries, 2), .cost = room.cost / 2});
  reserved.count = std::max(reserved.count, 1);
  charge(room, reserved);

  std::ranges::stable_sort(prompts_, {}, &Sequence::backlog);
  for (Sequence* sequence : prompts_) {
    if (sequence == &oldest) charge(room, reserved, -1);
    Chunk chunk = fit(*sequence, room);
    if (sequence == &oldest) chunk.count = std::max(chunk.count, reserved.count);
    if (chunk.count == 0) continue;
    charge(room, chunk);
    chunks_.push_back(chunk);
  }
}

Scheduler::Chunk Scheduler::fit(Sequence& sequence, const Room& room) const {
  const auto tokens = static_cast<int>(std::min<double>(room.tokens, room.cost / token_cost(sequence)));
  return {.sequence = &sequence, .count = tokens > 0 && room.queries > 0 ? sequence.chunk(tokens, room.queries) : 0};
}

void Scheduler::charge(Room& room, const Chunk& chunk, int sign) const {
  room.tokens -= sign * chunk.count;
  room.queries -= sign * chunk.sequence->queries_in(chunk.count);
  room.cost -= sign * chunk.count * token_cost(*chunk.sequence);
}

double Scheduler::token_cost(const Sequence& sequence) const {
  return 1 + (sequence.position() * options_.attention_cost);
}

std::vector<Output> Scheduler::collect() {
  std::vector<Answer> answers = backend_->collect();
  const std::vector<Asker> askers = std::move(in_flight_.front());
  in_flight_.pop_front();

  std::vector<Output> outputs;
  outputs.reserve(running_.size());
  for (std::size_t i = 0; i < askers.size(); ++i) {
    const RequestId id = askers[i].request;
    const auto entry = sequences_.find(id);
    // It ended or began again after this step was submitted.
    if (entry == sequences_.end() || entry->second.attempt() != askers[i].attempt) continue;
    Sequence& sequence = entry->second;
    // Only the last step in flight can hold a draft.
    const int drafted = in_flight_.empty() ? sequence.drafted() : 0;
    if (drafted == 0 && !answers[i].finite && sequence.recover(pages_)) {
      requeue(sequence);
      continue;
    }

    if (outputs.empty() || outputs.back().request != id) {
      outputs.push_back({.request = id, .cached_tokens = sequence.cached_tokens()});
    }
    Output& output = outputs.back();
    if (drafted > 0) {
      totals_.drafted_tokens += drafted;
      totals_.accepted_tokens +=
          sequence.settle(std::span(answers).subspan(i, drafted + 1), options_.eos_token_ids, output);
      sequence.publish(pages_);
      i += drafted;
      if (output.tokens.empty()) {
        outputs.pop_back();
        continue;
      }
    } else if (answers[i].finite) {
      sequence.accept(std::move(answers[i]), options_.eos_token_ids, output);
      sequence.publish(pages_);
    } else {
      output.finish_reason = FinishReason::kError;
      output.error = options_.overflow_message;
    }
    if (output.finish_reason != FinishReason::kNone) remove(id);
  }
  for (const Output& output : outputs) totals_.generated_tokens += std::ssize(output.tokens);
  return outputs;
}

}  // namespace halfweight
