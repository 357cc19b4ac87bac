#include "engine/page_cache.h"

#include <algorithm>
#include <utility>

#include "sampling/rules.h"

namespace halfweight {

PageCache::Key::Key(Prefix prefix, PageTokens page_tokens) : before(prefix) {
  std::ranges::copy(page_tokens, tokens.begin());
}

std::size_t PageCache::Hash::operator()(const Key& key) const {
  std::uint64_t state = key.before;
  for (const Token token : key.tokens) state = sampling::split_mix(state, token);
  return state;
}

int PageCache::take() {
  int page = 0;
  if (free_.available() > 0) {
    page = free_.take();
  } else {
    page = idle_.front();
    idle_.pop_front();
    withdraw(page);
  }
  pages_[page].users = 1;
  return page;
}

std::optional<PageCache::Loan> PageCache::borrow(Prefix before, PageTokens tokens) {
  const auto entry = published_.find({before, tokens});
  if (entry == published_.end()) return std::nullopt;
  Page& page = pages_[entry->second.page];
  if (page.users++ == 0) idle_.erase(page.place);
  return entry->second;
}

void PageCache::give_back(int page) {
  if (--pages_[page].users > 0) return;
  if (pages_[page].key == nullptr) {
    free_.give_back(page);
  } else {
    pages_[page].place = idle_.insert(idle_.end(), page);
  }
}

Prefix PageCache::publish(int page, Prefix before, PageTokens tokens) {
  const auto [entry, is_new] = published_.try_emplace({before, tokens}, Loan{.page = page, .prefix = ++last_prefix_});
  if (is_new) pages_[page].key = &entry->first;
  return entry->second.prefix;
}

void PageCache::withdraw(int page) {
  if (const Key* key = std::exchange(pages_[page].key, nullptr)) published_.erase(published_.find(*key));
}

}  // namespace halfweight
