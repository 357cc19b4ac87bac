// One sequence's pages of the KV cache: a page table for each group of layers.
//
// The full groups hold the whole text. The windowed groups hold a range of pages that slides along it. While a prompt
// is computed, that range is as long as any step can need, so an admitted sequence needs more pages before it decodes
// only in place of shared ones. The pages that it leaves behind stay in the prefix cache until their room is needed.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "engine/page_cache.h"

namespace halfweight {

class PageTables {
 public:
  /// The cache must outlive this.
  PageTables(PageCache& cache, Prefix empty_prefix) : cache_(&cache), prefix_(std::move(empty_prefix)) {}

  [[nodiscard]] int held() const;
  /// About how many of those no other sequence holds, so that `release` would make them available.
  [[nodiscard]] int held_alone() const;
  /// The most pages that it comes to hold beyond those for `from` tokens, while it decodes up to `to` tokens.
  [[nodiscard]] int growth(int from, int to) const;
  /// The pages that a text of this length needs for now, beyond those held.
  [[nodiscard]] int missing(int length) const;
  /// The length that the text can reach with all of the available pages. It must hold the pages of its last token.
  [[nodiscard]] int room() const;
  /// The length in pages of the text that was borrowed or published.
  [[nodiscard]] int known() const { return known_; }
  /// Points a segment at the tables.
  void describe(Segment& segment) const;

  /// Takes the pages for the longest start of `text` after which the prefix cache lets computing go on. It must hold
  /// none.
  void borrow(std::span<const Token> text);
  /// Takes `missing(length)` pages, which must be available.
  void grow(int length);
  /// Offers the pages that `text` fills to the prefix cache.
  void publish(std::span<const Token> text);
  /// Frees the pages that no token from `position` on attends to.
  void slide(int position);
  /// Takes the pages that it holds out of the prefix cache.
  void withdraw();
  /// Frees all pages.
  void release(const Prefix& empty_prefix);

 private:
  /// How far the windowed groups reach for a text of this many pages.
  [[nodiscard]] int window_end(int pages) const;
  void enter(BundleId bundle);

  PageCache* cache_;
  /// These have a bundle for each page of the text. The windowed ones before `first_kept_` are not held.
  std::vector<BundleId> full_;
  std::vector<BundleId> windowed_;
  int first_kept_ = 0;
  /// The pages of those bundles, as back ends take them.
  std::vector<std::vector<int>> tables_;

  int known_ = 0;
  /// The prefix cache's name for the text of the `known_` pages.
  Prefix prefix_;
};

}  // namespace halfweight
