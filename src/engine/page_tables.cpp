#include "engine/page_tables.h"

#include <algorithm>
#include <limits>

namespace halfweight {
namespace {

PageTokens page_of(std::span<const Token> text, int page) {
  return text.subspan(static_cast<std::size_t>(page) * kPageTokens).first<kPageTokens>();
}

int count(const std::vector<BundleId>& bundles) { return static_cast<int>(bundles.size()); }

}  // namespace

int PageTables::held() const {
  const CachePolicy& policy = cache_->policy();
  return (policy.full * count(full_)) + (policy.windowed * (count(windowed_) - first_kept_));
}

int PageTables::held_alone() const {
  // Whoever shares a page of a text also shares those before it.
  const auto is_shared = [this](BundleId bundle) { return cache_->is_shared(bundle); };
  if (full_.empty() || !is_shared(full_.front())) return held();
  const auto shared = static_cast<int>(std::ranges::partition_point(full_, is_shared) - full_.begin());
  const CachePolicy& policy = cache_->policy();
  return held() - (policy.full * shared) - (policy.windowed * std::max(0, shared - first_kept_));
}

int PageTables::growth(int from, int to) const {
  CachePolicy decoding = cache_->policy();
  decoding.step_tokens = 1;
  return static_cast<int>(decoding.pages_for(std::max(from, to)) - decoding.pages_for(from));
}

int PageTables::window_end(int pages) const {
  const CachePolicy& policy = cache_->policy();
  return policy.windowed == 0 ? 0
                              : static_cast<int>(std::min<std::int64_t>(pages, first_kept_ + policy.window_pages()));
}

int PageTables::missing(int length) const {
  const CachePolicy& policy = cache_->policy();
  const int pages = ceil_div(length, kPageTokens);
  return (policy.full * std::max(0, pages - count(full_))) +
         (policy.windowed * std::max(0, window_end(pages) - count(windowed_)));
}

int PageTables::room() const {
  const std::int64_t pages = std::int64_t{count(full_)} + (cache_->available() / cache_->policy().groups());
  return static_cast<int>(std::min<std::int64_t>(pages * kPageTokens, std::numeric_limits<int>::max()));
}

void PageTables::describe(Segment& segment) const {
  segment.pages = tables_.front();
  segment.more_pages = std::span(tables_).subspan(1);
}

void PageTables::enter(BundleId bundle) {
  cache_->for_each_page(bundle, [&](int group, int page) { tables_[group].push_back(page); });
}

void PageTables::borrow(std::span<const Token> text) {
  const CachePolicy& policy = cache_->policy();
  // A start of the text is usable if the full groups have all of it, and the windowed groups have its end.
  Prefix before = prefix_;
  int windows_from = 0;
  for (int page = 0; page < std::ssize(text) / kPageTokens; ++page) {
    const auto hit = cache_->find(BundleKind::kFull, before, page_of(text, page));
    if (!hit) break;
    full_.push_back(hit->bundle);
    if (policy.windowed > 0) {
      const auto window_hit = cache_->find(BundleKind::kWindowed, before, page_of(text, page));
      windowed_.push_back(window_hit ? window_hit->bundle : 0);
      if (!window_hit) windows_from = page + 1;
    }
    before = {.name = hit->name};
    if (windows_from > policy.first_kept((page + 1) * kPageTokens)) continue;
    known_ = page + 1;
    prefix_ = before;
  }

  first_kept_ = policy.first_kept(known_ * kPageTokens);
  full_.resize(known_);
  windowed_.resize(window_end(known_));
  tables_.resize(policy.groups());
  for (std::vector<int>& table : std::span(tables_).subspan(policy.full)) table.resize(first_kept_);
  for (const std::span<const BundleId> bundles : {std::span(full_), std::span(windowed_).subspan(first_kept_)}) {
    for (const BundleId bundle : bundles) {
      cache_->borrow(bundle);
      enter(bundle);
    }
  }
}

void PageTables::grow(int length) {
  const int pages = ceil_div(length, kPageTokens);
  while (count(full_) < pages) enter(full_.emplace_back(cache_->take(BundleKind::kFull)));
  while (count(windowed_) < window_end(pages)) enter(windowed_.emplace_back(cache_->take(BundleKind::kWindowed)));
}

void PageTables::publish(std::span<const Token> text) {
  for (; known_ < std::ssize(text) / kPageTokens; ++known_) {
    if (known_ >= first_kept_ && !windowed_.empty()) cache_->publish(windowed_[known_], prefix_, page_of(text, known_));
    prefix_ = cache_->publish(full_[known_], prefix_, page_of(text, known_));
  }
}

void PageTables::slide(int position) {
  for (const int first = cache_->policy().first_kept(position); first_kept_ < first; ++first_kept_)
    cache_->give_back(windowed_[first_kept_]);
}

void PageTables::withdraw() {
  for (const BundleId bundle : full_) cache_->withdraw(bundle);
  for (const BundleId bundle : std::span(windowed_).subspan(first_kept_)) cache_->withdraw(bundle);
}

void PageTables::release(const Prefix& empty_prefix) {
  for (int page = count(full_) - 1; page >= 0; --page) {
    if (page >= first_kept_ && page < count(windowed_)) cache_->give_back(windowed_[page]);
    cache_->give_back(full_[page]);
  }
  full_.clear();
  windowed_.clear();
  for (std::vector<int>& table : tables_) table.clear();
  first_kept_ = known_ = 0;
  prefix_ = empty_prefix;
}

}  // namespace halfweight
