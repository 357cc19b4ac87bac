#include "engine/scheduler.h"

#include <algorithm>
#include <limits>
#include <ranges>
#include <utility>

#include "base/portable.h"

namespace halfweight {
namespace {

/// A sequence may pass one that waits for pages if it needs this many times fewer.
constexpr int kBackfillRatio = 4;
constexpr int kMostBackfillTries = 64;
/// The forecast is not exact, and sequences take whole pages at uneven times, so each is left this many to spare.
constexpr int kSparePages = 2;
/// Owns a sample whose result is to be discarded.
constexpr RequestId kNobody = -1;
/// Prompts wait at most this many steps for others to fill their tile.
constexpr int kMostDeferrals = 4;
/// Decoding sequences rest only in a step whose prompts fill no more than this part of a tile.
constexpr int kFewPromptTokensDivisor = 16;

/// Whether a running sequence is in prefill: it has more than one token to compute, and may compute them now.
bool is_prompt(const Sequence& sequence) { return sequence.ready() && sequence.backlog() > 1; }

/// The key includes the size class, so that a sequence never waits for a larger group, which may be slow to get there.
std::uint64_t pending_key(std::uint64_t page_hash, const FairQueue::Entry& entry) {
  return page_hash + entry.group->size_class;
}

}  // namespace

Scheduler::Scheduler(Backend& backend, SchedulerOptions options)
    : backend_(&backend),
      late_drawing_(dynamic_cast<LateDrawing*>(&backend)),
      options_(std::move(options)),
      slots_(options_.backend.max_slots),
      pages_(options_.pages, options_.cache) {}

void Scheduler::add(RequestId first, const CheckedRequests& requests) {
  // What shares a step changes rounding. So an idle engine forgets its past, and a repeated call gets the same steps.
  if (queue_.empty()) {
    lengths_ = {};
    first_since_idle_ = first;
    deferrals_ = 0;
    next_to_rest_ = 0;
  }
  std::vector<Sequence> sequences;
  sequences.reserve(count_completions(requests));
  for (const auto& request : requests) {
    for (int i = 0; i < request->completions; ++i) {
      sequences.emplace_back(first++, request, i, options_.backend.max_positions, pages_, options_.prefix_caching);
    }
  }
  if (sequences.empty()) return;
  queue_.add(std::move(sequences));
  stalled_ = false;
}

void Scheduler::remove(RequestId request) {
  Entry* entry = queue_.find(request);
  if (entry == nullptr) return;
  const Sequence& ended = entry->sequence;
  if (ended.has_drawn() && ended.most_to_come() > 0) lengths_.note_stop(ended.output_length());
  entry->sequence.release(slots_);
  queue_.erase(*entry);
  stalled_ = false;
}

void Scheduler::allow(RequestId request, std::vector<std::uint32_t> mask) {
  if (Entry* entry = queue_.find(request)) entry->sequence.allow(std::move(mask));
  stalled_ = false;
}

std::vector<Output> Scheduler::step() {
  if (std::exchange(has_late_draws_, false)) draw_late();
  while (std::ssize(in_flight_) < backend_->pipeline_depth() && submit()) {
  }
  stalled_ = in_flight_.empty();
  if (stalled_) return {};
  std::vector<Output> outputs = collect();
  // The device has been idle since it verified the drafts, so give it a step before returning to the caller.
  if (in_flight_.empty() && std::exchange(verifying_, false) && backend_->pipeline_depth() > 1) submit();
  return outputs;
}

bool Scheduler::awaits_masks() const {
  return std::ranges::any_of(queue_.running(), &Sequence::awaits_mask, &Entry::sequence);
}

Scheduler::LateDraws Scheduler::late_draws() const {
  if (!has_late_draws_) return {};
  const auto lacks_mask = [](const Sequence& sequence) { return sequence.draws_late() && sequence.awaits_mask(); };
  return {.samples = static_cast<int>(in_flight_.back().size()),
          .without_mask = static_cast<int>(std::ranges::count_if(queue_.running(), lacks_mask, &Entry::sequence)),
          .device_works = late_drawing_->is_working()};
}

EngineMetrics Scheduler::metrics() const {
  EngineMetrics metrics = totals_;
  metrics.waiting = queue_.waiting();
  metrics.running = static_cast<int>(queue_.running().size());
  metrics.total_pages = options_.pages;
  metrics.used_pages = options_.pages - pages_.available();
  metrics.cached_pages = pages_.idle();
  return metrics;
}

bool Scheduler::submit() {
  if (verifying_) return false;
  grow_running();
  admit_waiting();
  schedule();
  if (chunks_.empty()) return false;

  step_.segments.clear();
  step_.tokens.clear();
  step_.samples.clear();
  step_.histories.clear();
  step_.masks.clear();
  step_.verifies = verifying_;
  std::vector<SampleOwner> owners;
  owners.reserve(chunks_.size());
  for (const bool single : {true, false}) {
    for (const auto& [sequence, count] : chunks_) {
      if ((count == 1) != single) continue;
      sequence->advance(count, step_);
      sequence->settle_pages();
      has_late_draws_ = has_late_draws_ || sequence->draws_late();
      owners.resize(step_.samples.size(), {.request = sequence->id(), .attempt = sequence->attempt()});
    }
  }
  backend_->submit(step_);
  in_flight_.push_back(std::move(owners));
  ++totals_.steps;
  return true;
}

void Scheduler::draw_late() {
  late_samples_.assign(step_.samples.size(), {.slot = -1});
  late_masks_.clear();
  for (std::size_t i = 0; i < step_.samples.size(); ++i) {
    if (step_.samples[i].slot != LateDrawing::kDrawnLate) continue;
    SampleOwner& owner = in_flight_.back()[i];
    Entry* entry = queue_.find(owner.request);
    if (entry == nullptr || !entry->sequence.draws_late()) continue;  // It has ended or restarted.
    if (entry->sequence.awaits_mask()) {
      entry->sequence.take_back();
      owner.request = kNobody;
    } else {
      late_samples_[i] = entry->sequence.draw_late(step_.samples[i].row, late_masks_);
    }
  }
  if (!late_masks_.empty()) late_drawing_->draw_late(late_samples_, late_masks_);
}

void Scheduler::grow_running() {
  prompts_.clear();
  most_growth_ = 0;
  has_forecast_ = false;
  FairQueue::Entries& running = queue_.running();
  for (auto place = running.begin(); place != running.end();) {
    Entry& entry = *place;
    if (entry.sequence.missing_pages() > pages_.available()) {
      // The youngest sequence is preempted, unless fairness says that one of a larger group should be.
      Entry* victim = queue_.victim_for(running.back(), 0);
      if (victim == nullptr) victim = &running.back();
      if (victim == &entry) ++place;
      preempt(*victim);
      continue;
    }
    entry.sequence.take_pages();
    most_growth_ += most_growth(entry.sequence);
    if (is_prompt(entry.sequence)) prompts_.push_back(&entry);
    ++place;
  }
}

void Scheduler::admit_waiting() {
  // Limiting how many sequences may be passed over keeps scheduling fast, however long the queue is.
  queue_.begin_round(totals_.steps, options_.backend.max_slots);
  prompts_indexed_ = 0;
  while (Entry* entry = queue_.next_turn()) {
    if (slots_.available() == 0 && queue_.victim_for(*entry, 0) == nullptr) {
      queue_.skip_classes(entry->group->size_class, entry->group->size_class);
    } else if (!gains_by_waiting(*entry) && !start(*entry)) {
      return backfill(*entry);
    }
  }
}

void Scheduler::backfill(Entry& blocked) {
  // Larger groups may not pass the blocked sequence. If it was preempted, groups of its own size may not either.
  queue_.skip_classes(blocked.group->size_class + (blocked.sequence.has_started() ? 0 : 1));
  queue_.skip_group(*blocked.group);
  if (!blocked.blocked_at) blocked.blocked_at = queue_.now();

  // The sequences that pass it hold at most half of the pages that it does not need. So it starts, at the latest, when
  // the sequences before it have ended.
  const int needed = blocked.sequence.missing_pages();
  int allowance = (options_.pages - needed) / 2;
  for (const Entry& entry : std::views::reverse(queue_.running())) {
    if (entry.started_at <= blocked.blocked_at) break;
    allowance -= entry.sequence.held_pages();
  }
  for (int tries = 0; tries < kMostBackfillTries; ++tries) {
    Entry* entry = queue_.next_turn();
    if (entry == nullptr) return;
    const int pages = entry->sequence.missing_pages();
    if (pages > std::min(allowance, needed / kBackfillRatio)) {
      queue_.skip_group(*entry->group);
    } else if (!gains_by_waiting(*entry) && start(*entry)) {
      allowance -= pages;
    }
  }
}

bool Scheduler::gains_by_waiting(Entry& entry) {
  const std::span<const std::uint64_t> hashes = entry.sequence.borrowable_hashes();
  if (hashes.empty() || prompts_.empty()) return false;
  if (prompts_indexed_ == 0) pending_pages_.clear();
  for (; prompts_indexed_ < prompts_.size(); ++prompts_indexed_) {
    const Entry& other = *prompts_[prompts_indexed_];
    const std::optional<std::uint64_t> hash = other.sequence.next_page_hash();
    if (!hash) continue;
    const int wait = prompts_indexed_ == 0 ? 0 : other.sequence.backlog();  // The oldest advances in every step.
    int& least = pending_pages_.try_emplace(pending_key(*hash, other), wait).first->second;
    least = std::min(least, wait);
  }
  const auto is_pending = [&](std::uint64_t hash) {
    const auto page = pending_pages_.find(pending_key(hash, entry));
    return page != pending_pages_.end() && page->second <= entry.sequence.length();
  };
  // The search resumes where it last succeeded, so that a long prompt is not searched from its start in every step.
  const auto rest = hashes.subspan(std::min(entry.awaited_page, hashes.size()));
  const auto found = std::ranges::find_if(rest, is_pending);
  entry.awaited_page = found == rest.end() ? 0 : found - hashes.begin();
  return found != rest.end();
}

bool Scheduler::start(Entry& entry) {
  Sequence& sequence = entry.sequence;
  if (sequence.awaits_draw()) return false;
  sequence.borrow_pages();
  if (!make_room(entry)) {
    sequence.release(slots_);
    return false;
  }
  if (!sequence.has_started()) {
    totals_.prompt_tokens += sequence.length();
    totals_.cached_prompt_tokens += sequence.position();
  }
  sequence.start(slots_);
  sequence.take_pages();
  most_growth_ += most_growth(sequence);
  if (has_forecast_) forecast_.add(expected_demand(sequence));
  queue_.start(entry);
  if (is_prompt(sequence)) prompts_.push_back(&entry);
  return true;
}

bool Scheduler::make_room(const Entry& entry) {
  const int needed = entry.sequence.missing_pages();
  const auto fits = [&] { return slots_.available() > 0 && needed <= pages_.available(); };
  if (fits() && has_room_to_grow(entry)) return true;
  // A sequence that may preempt others needs no room to grow, since it may preempt again. If it lacks pages, the
  // victim's group must keep as many as it asks for, so that one long prompt cannot push out a whole group.
  while (Entry* victim = queue_.victim_for(entry, needed > pages_.available() ? needed : 0)) {
    if (fits()) return true;
    preempt(*victim);
    queue_.hold_back(victim->group->size_class);
    if (fits()) return true;
  }
  return false;
}

bool Scheduler::has_room_to_grow(const Entry& entry) {
  const FairQueue::Entries& running = queue_.running();
  const int room = pages_.available() - entry.sequence.missing_pages();
  if (running.empty() || most_growth_ + most_growth(entry.sequence) <= room) return true;
  // Only sequences that passed it are left, and more of them could keep it waiting for ever.
  if (entry.blocked_at && running.front().started_at > entry.blocked_at) return true;
  const std::int64_t spare = kSparePages * std::ssize(running) * options_.cache.groups();
  if (spare > room) return false;
  if (!std::exchange(has_forecast_, true)) {
    lengths_.update();
    std::vector<PageDemand> demands;
    demands.reserve(running.size());
    for (const Entry& other : running) demands.push_back(expected_demand(other.sequence));
    forecast_.assign(std::move(demands));
  }
  return forecast_.peak_with(expected_demand(entry.sequence)) <= static_cast<double>(room - spare);
}

int Scheduler::most_growth(const Sequence& sequence) const {
  return sequence.growth(std::min(sequence.most_to_come(), options_.forecast_steps));
}

PageDemand Scheduler::expected_demand(const Sequence& sequence) const {
  const int most = std::min(sequence.most_to_come(), options_.forecast_steps);
  return sequence.demand(lengths_.guess(sequence.output_length(), most, sequence.id() - first_since_idle_));
}

void Scheduler::preempt(Entry& entry) {
  has_forecast_ = false;
  if (is_prompt(entry.sequence) && std::erase(prompts_, &entry) > 0) prompts_indexed_ = 0;
  requeue(entry);
  ++totals_.preemptions;
}

void Scheduler::requeue(Entry& entry) {
  entry.sequence.release(slots_);
  queue_.requeue(entry);
}

void Scheduler::schedule() {
  chunks_.clear();
  bool decodes = false;
  for (Entry& entry : queue_.running()) {
    Sequence& sequence = entry.sequence;
    if (sequence.ready(late_drawing_ != nullptr) && sequence.backlog() == 1)
      chunks_.push_back({.sequence = &sequence, .count = 1});
    decodes = decodes || sequence.has_drawn();
  }
  const int singles = static_cast<int>(chunks_.size());
  if (prompts_.empty()) {
    rest_excess(singles);
    return schedule_drafts();
  }
  const bool paced = options_.mixed_tokens > 0 && decodes;
  schedule_prompts({.tokens = options_.backend.max_tokens - singles,
                    .samples = options_.backend.max_samples - singles,
                    .cost = paced ? options_.mixed_tokens : std::numeric_limits<double>::infinity()});
  if (singles > 0) round_step_down(singles);
  rest_excess(singles);
}

void Scheduler::rest_excess(int singles) {
  const int multiple = options_.token_multiple;
  if (!options_.rests_excess || singles < multiple) return;
  int tokens = 0;
  for (const Chunk& chunk : chunks_) tokens += chunk.count;
  const int excess = tokens % multiple;
  // On an H100, a tile that is half full costs about as much for each token as a full one.
  if (2 * excess >= multiple || tokens - singles > multiple / kFewPromptTokensDivisor) return;
  // While others wait for room, the youngest rest, so that the oldest make room sooner. After that all take turns, so
  // that none is left to run on alone.
  const auto end = chunks_.begin() + singles;
  if (queue_.waiting() == 0) {
    next_to_rest_ = (next_to_rest_ + excess) % singles;
    std::rotate(chunks_.begin(), chunks_.begin() + next_to_rest_, end);
  }
  chunks_.erase(end - excess, end);
}

void Scheduler::round_step_down(int singles) {
  const std::span<Chunk> prompts = std::span(chunks_).subspan(singles);
  int tokens = 0;
  bool more_will_come = queue_.waiting() > 0;
  bool is_limited = false;  // By the step's budget, which the next step has too, so waiting would not fill a tile.
  for (const auto& [sequence, count] : prompts) {
    tokens += count;
    more_will_come = more_will_come || sequence->backlog() >= count + options_.token_multiple;
    is_limited = is_limited || sequence->backlog() > count;
  }
  int excess = (singles + tokens) % options_.token_multiple;
  const bool cuts_most = 2 * excess > tokens;
  // Each chunk keeps a token, so that the oldest prompt is still sure to end.
  const bool pays = more_will_come && excess <= tokens - std::ssize(prompts) && !(is_limited && cuts_most);
  const bool defers = pays && cuts_most;
  deferrals_ = defers && deferrals_ < kMostDeferrals ? deferrals_ + 1 : 0;
  if (!pays || (defers && deferrals_ == 0)) return;
  for (Chunk& chunk : std::views::reverse(prompts)) {
    const int cut = std::min(excess, chunk.count - 1);
    chunk.count -= cut;
    excess -= cut;
  }
}

void Scheduler::schedule_drafts() {
  int budget = options_.backend.max_verified_tokens - static_cast<int>(chunks_.size());
  if (budget <= 0) return;
  offers_.clear();
  for (Chunk& chunk : chunks_) {
    const int length = std::min(chunk.sequence->find_draft(), options_.draft_tokens);
    if (length > 0) offers_.emplace_back(&chunk, length);
  }
  auto sharers = static_cast<int>(offers_.size());
  for (const auto& [chunk, length] : offers_) {
    Sequence& sequence = *chunk->sequence;
    sequence.draft(std::min(length, ceil_div(budget, sharers--)));
    chunk->count += sequence.drafted();
    budget -= sequence.drafted();
    verifying_ = verifying_ || sequence.drafted() > 0;
  }
}

void Scheduler::schedule_prompts(Budget budget) {
  Sequence& oldest = prompts_.front()->sequence;
  Chunk reserved = fit(
      oldest, {.tokens = ceil_div(budget.tokens, 2), .samples = ceil_div(budget.samples, 2), .cost = budget.cost / 2});
  reserved.count = std::max(reserved.count, 1);
  charge(budget, reserved);

  for (Entry* entry : prompts_) entry->group->backlog = 0;
  for (Entry* entry : prompts_) entry->group->backlog += entry->sequence.backlog();
  std::ranges::stable_sort(
      prompts_, {}, [](const Entry* entry) { return std::pair(entry->group->backlog, entry->sequence.backlog()); });
  for (Entry* entry : prompts_) {
    Sequence* sequence = &entry->sequence;
    if (sequence == &oldest) charge(budget, reserved, -1);
    Chunk chunk = fit(*sequence, budget);
    if (sequence == &oldest) chunk.count = std::max(chunk.count, reserved.count);
    if (chunk.count == 0) continue;
    charge(budget, chunk);
    chunks_.push_back(chunk);
  }
}

Scheduler::Chunk Scheduler::fit(Sequence& sequence, const Budget& budget) const {
  const auto tokens = static_cast<int>(std::min<double>(budget.tokens, budget.cost / token_cost(sequence)));
  return {.sequence = &sequence,
          .count = tokens > 0 && budget.samples > 0 ? sequence.chunk(tokens, budget.samples) : 0};
}

void Scheduler::charge(Budget& budget, const Chunk& chunk, int sign) const {
  budget.tokens -= sign * chunk.count;
  budget.samples -= sign * chunk.sequence->samples_in(chunk.count);
  budget.cost -= sign * chunk.count * token_cost(*chunk.sequence);
}

double Scheduler::token_cost(const Sequence& sequence) const {
  return 1 + (sequence.position() * options_.attention_cost);
}

std::vector<Output> Scheduler::collect() {
  awaits_device_.store(true, std::memory_order_relaxed);
  std::vector<SampleResult> results = backend_->collect();
  awaits_device_.store(false, std::memory_order_relaxed);
  const std::vector<SampleOwner> owners = std::move(in_flight_.front());
  in_flight_.pop_front();

  std::vector<Output> outputs;
  outputs.reserve(queue_.running().size());
  for (std::size_t i = 0; i < owners.size(); ++i) {
    const RequestId id = owners[i].request;
    Entry* entry = queue_.find(id);
    // The request may have ended or restarted since this step was submitted.
    if (entry == nullptr || entry->sequence.attempt() != owners[i].attempt) continue;
    Sequence& sequence = entry->sequence;
    // Only the last step in flight can hold a draft.
    const int drafted = in_flight_.empty() ? sequence.drafted() : 0;
    if (drafted == 0 && !results[i].finite && sequence.recover()) {
      requeue(*entry);
      continue;
    }

    if (outputs.empty() || outputs.back().request != id) {
      outputs.push_back({.request = id, .cached_tokens = sequence.cached_tokens()});
    }
    Output& output = outputs.back();
    if (drafted > 0) {
      totals_.drafted_tokens += drafted;
      totals_.accepted_tokens += sequence.verify_draft(std::span(results).subspan(i, drafted + 1), output);
      sequence.settle_pages();
      i += drafted;
      if (output.tokens.empty()) {
        outputs.pop_back();
        continue;
      }
    } else if (results[i].finite) {
      sequence.accept(std::move(results[i]), output);
      sequence.settle_pages();
    } else {
      output.finish_reason = FinishReason::kError;
      output.error = options_.overflow_message;
    }
    lengths_.note_tokens(sequence.output_length(), static_cast<int>(output.tokens.size()));
    if (output.finish_reason != FinishReason::kNone) remove(id);
  }
  for (const Output& output : outputs) totals_.generated_tokens += std::ssize(output.tokens);
  return outputs;
}

}  // namespace halfweight
