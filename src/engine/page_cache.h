// The pages of the KV cache, and the prefix cache over them.
//
// Pages are handed out in *bundles*. A bundle holds `kPageTokens` tokens of a text in all the full groups of layers, or
// in all the windowed ones (backend/cache_groups.h). In a model without windows, a bundle is one page. In a model with
// only windows, a full bundle has no pages, and serves only to name its text.
//
// A bundle is published when it is offered for sharing. It is found by its tokens and by the serial number (`name`) of
// the text before it; a text's first bundle is found by its tokens and its request's salt. Keys are compared in full,
// and no number is given twice, so a hit is always the same text under the same salt. A published bundle that nobody
// uses stays until its room is needed, and the least recently used is evicted first.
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

#include "engine/cache_policy.h"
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

using BundleId = int;
enum class BundleKind : std::uint8_t { kFull, kWindowed };

class PageCache {
 public:
  struct Hit {
    BundleId bundle = 0;
    /// For a full bundle, the name of the text up to its end.
    std::uint64_t name = 0;
  };

  explicit PageCache(int size, const CachePolicy& policy = {}) : policy_(policy), free_(size), next_pages_(size) {}

  [[nodiscard]] const CachePolicy& policy() const { return policy_; }
  /// `available` counts the pages that nobody uses, and `idle` those among them that are published.
  [[nodiscard]] int available() const { return free_.available() + idle(); }
  [[nodiscard]] int idle() const { return idle_pages_; }

  /// Returns a bundle to write, evicting others if too few pages are free. Enough must be `available`.
  BundleId take(BundleKind kind);
  /// Looks for the bundle that holds `tokens` after `before`. It may be evicted by the next `take`, unless borrowed.
  [[nodiscard]] std::optional<Hit> find(BundleKind kind, const Prefix& before, PageTokens tokens) const;
  void borrow(BundleId id);
  [[nodiscard]] bool is_shared(BundleId id) const { return bundles_[id].users > 1; }
  /// Ends one `take` or `borrow`. Give a text's last bundle back first, so that it is evicted before the earlier ones.
  void give_back(BundleId id);

  /// Calls `visit(group, page)` for each page of a bundle.
  void for_each_page(BundleId id, const auto& visit) const {
    const Bundle& bundle = bundles_[id];
    const int first_group = bundle.kind == BundleKind::kFull ? 0 : policy_.full;
    for (int i = 0, page = bundle.first_page; i < pages_in(bundle.kind); ++i, page = next_pages_[page])
      visit(first_group + i, page);
  }

  /// Publishes a taken bundle that is now filled, unless another that is in use holds the same text. Returns the text
  /// up to its end.
  Prefix publish(BundleId id, const Prefix& before, PageTokens tokens);
  /// Unpublishes a bundle that is in use. What follows a full bundle in a text can then no longer be found either.
  void withdraw(BundleId id);

 private:
  struct Key {
    Key(BundleKind bundle_kind, Prefix prefix, PageTokens page_tokens);
    bool operator==(const Key&) const = default;

    BundleKind kind;
    Prefix before;
    std::array<Token, kPageTokens> tokens{};
  };
  struct Hash {
    std::size_t operator()(const Key& key) const;
  };
  struct Bundle {
    BundleKind kind = BundleKind::kFull;
    int first_page = 0;
    int users = 0;
    /// The bundle's key in `published_`, or null.
    const Key* key = nullptr;
    /// The bundle's place in `idle_`, while it has a key and no users.
    std::list<BundleId>::iterator place;
  };

  [[nodiscard]] int pages_in(BundleKind kind) const {
    return kind == BundleKind::kFull ? policy_.full : policy_.windowed;
  }
  void end_idling(const Bundle& bundle);
  void dissolve(BundleId id);

  CachePolicy policy_;
  FreeList free_;
  /// For each page of a bundle, the bundle's next page.
  std::vector<int> next_pages_;
  std::vector<Bundle> bundles_;
  std::vector<BundleId> unused_ids_;
  std::unordered_map<Key, Hit, Hash> published_;
  /// The published bundles that nobody uses, least recently used first.
  std::list<BundleId> idle_;
  int idle_pages_ = 0;
  std::uint64_t last_name_ = 0;
};

}  // namespace halfweight
