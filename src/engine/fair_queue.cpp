#include "engine/fair_queue.h"

#include <algorithm>
#include <bit>
#include <ranges>
#include <utility>

namespace halfweight {
namespace {

/// How many groups of a size class share its turns.
constexpr std::size_t kMostSharers = 8;
constexpr int kStepsHeldBack = 64;

}  // namespace

void FairQueue::add(std::vector<Sequence> sequences) {
  Group& group = groups_[++now_];
  group.arrival = group.last_turn = now_;
  group.size_class = static_cast<int>(std::bit_width(sequences.size())) - 1;
  for (Sequence& sequence : sequences) {
    const auto place = group.waiting.insert(group.waiting.end(), {.sequence = std::move(sequence), .group = &group});
    entries_.emplace(place->sequence.id(), place);
  }
  SizeClass& size_class = classes_[group.size_class];
  size_class.queued.emplace_hint(size_class.queued.end(), group.arrival, &group);
  ++size_class.groups;
}

FairQueue::Entry* FairQueue::find(RequestId id) {
  const auto found = entries_.find(id);
  return found == entries_.end() ? nullptr : &*found->second;
}

void FairQueue::erase(Entry& entry) {
  Group& group = *entry.group;
  SizeClass& size_class = classes_[group.size_class];
  const Entries::iterator place = entries_.extract(entry.sequence.id()).mapped();
  if (entry.started_at) {
    running_.erase(place);
    --group.running;
    --size_class.running;
  } else {
    group.waiting.erase(place);
    if (group.waiting.empty()) size_class.queued.erase(group.arrival);
  }
  if (group.running == 0 && group.waiting.empty()) {
    if (--size_class.groups == 0) size_class.held_until_step = 0;
    groups_.erase(Time{group.arrival});
  }
}

void FairQueue::begin_round(std::int64_t step, int most_passed) {
  step_ = step;
  open_classes_.clear();
  for (int index = 0; index < kSizeClasses && waiting() > 0; ++index) {
    SizeClass& size_class = classes_[index];
    if (size_class.queued.empty()) continue;
    size_class.sharers.clear();
    size_class.next_sharer = size_class.queued.begin();
    size_class.passes_left = most_passed;
    open_classes_.push_back(index);
  }
}

bool FairQueue::prepare_turn(SizeClass& size_class) const {
  if (size_class.passes_left == 0) return false;
  if (step_ < size_class.held_until_step && size_class.running >= size_class.most_running) return false;
  while (size_class.sharers.size() < kMostSharers && size_class.next_sharer != size_class.queued.end()) {
    Group* group = size_class.sharers.emplace_back((size_class.next_sharer++)->second);
    group->cursor = group->waiting.begin();
  }
  return !size_class.sharers.empty();
}

FairQueue::Entry* FairQueue::next_turn() {
  std::erase_if(open_classes_, [this](int index) { return !prepare_turn(classes_[index]); });
  if (open_classes_.empty()) return nullptr;
  SizeClass& size_class = classes_[std::ranges::min(
      open_classes_, {}, [this](int index) { return std::pair(classes_[index].load(), classes_[index].last_turn); })];
  Group& group = *std::ranges::min(size_class.sharers, {},
                                   [](const Group* sharer) { return std::pair(sharer->running, sharer->last_turn); });
  --size_class.passes_left;
  Entry& entry = *group.cursor++;
  if (group.cursor == group.waiting.end()) skip_group(group);
  return &entry;
}

void FairQueue::skip_group(const Group& group) { std::erase(classes_[group.size_class].sharers, &group); }

void FairQueue::skip_classes(int first, int last) {
  std::erase_if(open_classes_, [&](int index) { return index >= first && index <= last; });
}

void FairQueue::start(Entry& entry) {
  Group& group = *entry.group;
  SizeClass& size_class = classes_[group.size_class];
  running_.splice(running_.end(), group.waiting, entries_.at(entry.sequence.id()));
  entry.started_at = size_class.last_turn = ++now_;
  entry.blocked_at.reset();
  ++group.running;
  ++size_class.running;
  ++size_class.passes_left;
  if (group.waiting.empty()) {
    size_class.queued.erase(group.arrival);
  } else {
    group.last_turn = now_;
  }
}

void FairQueue::requeue(Entry& entry) {
  if (!std::exchange(entry.started_at, std::nullopt)) return;
  Group& group = *entry.group;
  SizeClass& size_class = classes_[group.size_class];
  group.waiting.splice(group.waiting.begin(), running_, entries_.at(entry.sequence.id()));
  size_class.queued.emplace(group.arrival, &group);
  --group.running;
  --size_class.running;
}

FairQueue::Entry* FairQueue::victim_for(const Entry& claimant, int pages_kept) {
  const int own_class = claimant.group->size_class;
  double heaviest = 2 * classes_[own_class].load(claimant.started_at ? 0 : 1);
  std::optional<int> victims_class;
  for (int index = own_class + 1; index < kSizeClasses; ++index) {
    if (classes_[index].running == 0 || classes_[index].load() < heaviest) continue;
    heaviest = classes_[index].load();
    victims_class = index;
  }
  if (!victims_class) return nullptr;

  // Take the youngest sequence of the group that runs the most, since it has the least work to lose.
  Entry* victim = nullptr;
  int widest = 1;
  for (Entry& entry : std::views::reverse(running_)) {
    if (entry.group->size_class != *victims_class || entry.group->running <= widest) continue;
    widest = entry.group->running;
    victim = &entry;
  }
  if (victim == nullptr) return nullptr;
  for (auto entry = running_.begin(); &*entry != victim && pages_kept > 0; ++entry) {
    if (entry->group == victim->group) pages_kept -= entry->sequence.held_pages();
  }
  return pages_kept > 0 ? nullptr : victim;
}

void FairQueue::hold_back(int size_class) {
  classes_[size_class].most_running = classes_[size_class].running;
  classes_[size_class].held_until_step = step_ + kStepsHeldBack;
  skip_classes(size_class, size_class);
}

}  // namespace halfweight
