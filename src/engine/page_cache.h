// The pages of the KV cache, and the prefix cache over them.
//
// A page is published when it is offered for sharing. It is found by its tokens and by the serial number (`name`) of
// the text before it; a text's first page is found by its tokens and its request's salt. Keys are compared in full, and
// no number is given twice, so a hit is always the same text under the same salt. A published page that nobody uses
// stays until its room is needed, and the least recently used is evicted first.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "backend/backend.h"
#include "engine/free_list.h"

namespace halfweight {

/// What precedes a page in a text.
struct Prefix {
  /// Equal prefixes are the same tokens under the same salt.
  bool operator==(const Prefix& other) const;

  /// A serial number for a text of whole pages, with its salt. 0 is the empty text.
  std::uint64_t name = 0;
  /// The salt is set only on the empty text, so the cache frees it along with the last page that has it.
  std::shared_ptr<const std::string> salt;
};

using PageTokens = std::span<const Token, kPageTokens>;

/// Continues a hash with a page's tokens.
std::uint64_t hash_page(std::uint64_t state, PageTokens tokens);

class PageCache {
 public:
  struct Loan {
    int page;
    /// The text up to the page's end.
    Prefix prefix;
  };

  explicit PageCache(int size) : free_(size), pages_(size) {}

  /// `available` counts the pages that nobody uses, and `idle` those among them that are published.
  [[nodiscard]] int available() const { return free_.available() + idle(); }
  [[nodiscard]] int idle() const { return static_cast<int>(idle_.size()); }

  /// Returns a page to write, evicting one if none is free. `available` must not be 0.
  int take();
  /// Shares the page that holds `tokens` after `before`, if there is one.
  std::optional<Loan> borrow(const Prefix& before, PageTokens tokens);
  /// Ends one `take` or `borrow`. Give a text's last page back first, so that it is evicted before the earlier ones.
  void give_back(int page);

  /// Publishes a taken page that is now full, unless another holds the same text. Returns the text up to its end.
  Prefix publish(int page, const Prefix& before, PageTokens tokens);
  /// Unpublishes a page that is in use. The pages that follow it in a text can then no longer be found either.
  void withdraw(int page);

 private:
  struct Key {
    Key(Prefix prefix, PageTokens page_tokens);
    bool operator==(const Key&) const = default;

    Prefix before;
    std::array<Token, kPageTokens> tokens{};
  };
  struct Hash {
    std::size_t operator()(const Key& key) const;
  };
  struct Page {
    int users = 0;
    /// The page's key in `published_`, or null.
    const Key* key = nullptr;
    /// The page's place in `idle_`, while it has a key and no users.
    std::list<int>::iterator place;
  };

  FreeList free_;
  std::vector<Page> pages_;
  std::unordered_map<Key, Loan, Hash> published_;
  /// The published pages that nobody uses, least recently used first.
  std::list<int> idle_;
  std::uint64_t last_name_ = 0;
};

}  // namespace halfweight
