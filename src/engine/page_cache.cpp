#include "engine/page_cache.h"

#include <algorithm>
#include <utility>

#include "sampling/rules.h"

namespace halfweight {

std::uint64_t hash_page(std::uint64_t state, PageTokens tokens) {
  for (const Token token : tokens) state = sampling::split_mix(state, token);
  return state;
}

bool Prefix::operator==(const Prefix& other) const {
  return name == other.name && (salt && other.salt ? *salt == *other.salt : salt == other.salt);
}

PageCache::Key::Key(BundleKind bundle_kind, Prefix prefix, PageTokens page_tokens)
    : kind(bundle_kind), before(std::move(prefix)) {
  std::ranges::copy(page_tokens, tokens.begin());
}

std::size_t PageCache::Hash::operator()(const Key& key) const {
  const std::uint64_t before = key.before.salt ? std::hash<std::string>{}(*key.before.salt) : key.before.name;
  return hash_page(before, key.tokens) + static_cast<std::size_t>(key.kind);
}

BundleId PageCache::take(BundleKind kind) {
  while (free_.available() < pages_in(kind)) {
    const BundleId oldest = idle_.front();
    end_idling(bundles_[oldest]);
    withdraw(oldest);
    dissolve(oldest);
  }
  Bundle bundle{.kind = kind, .users = 1};
  for (int i = 0; i < pages_in(kind); ++i) {
    const int page = free_.take();
    next_pages_[page] = std::exchange(bundle.first_page, page);
  }
  if (unused_ids_.empty()) {
    bundles_.push_back(bundle);
    return static_cast<BundleId>(bundles_.size() - 1);
  }
  const BundleId id = unused_ids_.back();
  unused_ids_.pop_back();
  bundles_[id] = bundle;
  return id;
}

std::optional<PageCache::Hit> PageCache::find(BundleKind kind, const Prefix& before, PageTokens tokens) const {
  const auto entry = published_.find({kind, before, tokens});
  return entry == published_.end() ? std::nullopt : std::optional(entry->second);
}

void PageCache::borrow(BundleId id) {
  if (bundles_[id].users++ == 0) end_idling(bundles_[id]);
}

void PageCache::give_back(BundleId id) {
  Bundle& bundle = bundles_[id];
  if (--bundle.users > 0) return;
  if (bundle.key == nullptr) return dissolve(id);
  bundle.place = idle_.insert(idle_.end(), id);
  idle_pages_ += pages_in(bundle.kind);
}

void PageCache::end_idling(const Bundle& bundle) {
  idle_.erase(bundle.place);
  idle_pages_ -= pages_in(bundle.kind);
}

void PageCache::dissolve(BundleId id) {
  for_each_page(id, [&](int /*group*/, int page) { free_.give_back(page); });
  unused_ids_.push_back(id);
}

Prefix PageCache::publish(BundleId id, const Prefix& before, PageTokens tokens) {
  const auto [entry, is_new] =
      published_.try_emplace({bundles_[id].kind, before, tokens}, Hit{.bundle = id, .name = ++last_name_});
  Hit& hit = entry->second;
  // A copy that is in use replaces an idle one, whose eviction would hide the rest of the text.
  if (Bundle& earlier = bundles_[hit.bundle]; !is_new && earlier.users == 0) {
    end_idling(earlier);
    dissolve(std::exchange(hit.bundle, id));
  }
  if (hit.bundle == id) bundles_[id].key = &entry->first;
  return {.name = hit.name};
}

void PageCache::withdraw(BundleId id) {
  if (const Key* key = std::exchange(bundles_[id].key, nullptr)) published_.erase(published_.find(*key));
}

}  // namespace halfweight
