#include "engine/scheduler.h"

#include <algorithm>
#include <utility>

namespace halfweight {

Scheduler::Scheduler(Backend& backend, SchedulerOptions options)
    : backend_(&backend), options_(std::move(options)), slots_(options_.backend.max_slots), pages_(options_.pages) {}

RequestId Scheduler::add(std::vector<Token> prompt, SamplingParams params) {
  const RequestId id = next_id_++;
  Sequence sequence(id, std::move(prompt), std::move(params), options_.backend.max_positions);
  waiting_.push_back(&sequences_.emplace(id, std::move(sequence)).first->second);
  return id;
}

void Scheduler::remove(RequestId request) {
  const auto entry = sequences_.find(request);
  if (entry == sequences_.end()) return;
  Sequence* sequence = &entry->second;
  sequence->release(slots_, pages_);
  if (std::erase(running_, sequence) == 0) waiting_.erase(std::ranges::find(waiting_, sequence));
  sequences_.erase(entry);
}

std::vector<Output> Scheduler::step() {
  while (std::ssize(in_flight_) < backend_->pipeline_depth() && submit()) {
  }
  return in_flight_.empty() ? std::vector<Output>{} : collect();
}

bool Scheduler::submit() {
  chunks_.clear();
  step_.segments.clear();
  step_.tokens.clear();
  step_.queries.clear();
  step_.histories.clear();

  Room room{.tokens = options_.backend.max_tokens, .queries = options_.backend.max_queries};
  plan_running(room);
  plan_waiting(room);
  if (chunks_.empty()) return false;

  std::vector<RequestId> askers;
  askers.reserve(options_.backend.max_queries - room.queries);
  for (const bool single : {true, false}) {
    for (const auto& [sequence, count] : chunks_) {
      if ((count == 1) != single) continue;
      sequence->advance(count, step_);
      askers.resize(step_.queries.size(), sequence->id());
    }
  }
  backend_->submit(step_);
  in_flight_.push_back(std::move(askers));
  return true;
}

void Scheduler::plan_running(Room& room) {
  for (std::size_t i = 0; i < running_.size(); ++i) {  // NOLINT(modernize-loop-convert): preemption shortens it.
    Sequence& sequence = *running_[i];
    while (sequence.missing_pages() > pages_.available()) {
      preempt_youngest();
      if (i == running_.size()) return;
    }
    if (sequence.backlog() > 0) plan(sequence, room);
  }
}

void Scheduler::plan_waiting(Room& room) {
  while (!waiting_.empty() && room.tokens > 0 && room.queries > 0 && slots_.available() > 0) {
    Sequence& sequence = *waiting_.front();
    // A spare page for each running request makes it unlikely that the newcomer is preempted at once.
    if (sequence.awaits_draw() || sequence.missing_pages() + std::ssize(running_) > pages_.available()) return;
    waiting_.pop_front();
    running_.push_back(&sequence);
    sequence.start(slots_, step_);
    plan(sequence, room);
  }
}

void Scheduler::plan(Sequence& sequence, Room& room) {
  sequence.take_pages(pages_);
  const int count = sequence.chunk(room.tokens, room.queries);
  room.tokens -= count;
  room.queries -= sequence.queries_in(count);
  chunks_.push_back({.sequence = &sequence, .count = count});
}

void Scheduler::preempt_youngest() {
  running_.back()->release(slots_, pages_);
  waiting_.push_front(running_.back());
  running_.pop_back();
}

std::vector<Output> Scheduler::collect() {
  std::vector<Answer> answers = backend_->collect();
  const std::vector<RequestId> askers = std::move(in_flight_.front());
  in_flight_.pop_front();

  std::vector<Output> outputs;
  outputs.reserve(running_.size());
  for (std::size_t i = 0; i < askers.size(); ++i) {
    const RequestId id = askers[i];
    const auto entry = sequences_.find(id);
    if (entry == sequences_.end()) continue;  // It ended after this step was submitted.
    if (outputs.empty() || outputs.back().request != id) outputs.push_back({.request = id});
    Output& output = outputs.back();
    if (answers[i].finite) {
      entry->second.accept(std::move(answers[i]), options_.eos_token_ids, output);
    } else {
      output.finish_reason = FinishReason::kError;
      output.error = options_.overflow_message;
    }
    if (output.finish_reason != FinishReason::kNone) remove(id);
  }
  return outputs;
}

}  // namespace halfweight
