// What kernels need to know about a step, in one block of memory that is uploaded before them.
#pragma once

#include <compare>
#include <cstddef>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "base/portable.h"

namespace halfweight::gpu {

struct TokenRow {
  /// Or `kLastDrawn`.
  Token token = 0;
  int slot = 0;
  int position = 0;
  /// Where the request's pages start in `StepTables::pages`.
  int pages = 0;
};

HALFWEIGHT_SHARED inline Token token_id(const TokenRow& row, const Token* last_drawn) {
  return row.token == kLastDrawn ? last_drawn[row.slot] : row.token;
}

/// One share of the context of a decoded token. A token's splits are consecutive; padding has none.
struct DecodeItem {
  int row = 0;
  int split = 0;
  int splits = 0;
  /// A copy of the row, which saves the kernel a trip to memory.
  TokenRow token;
};

/// A token's splits are merged this many at a time. With eight KV heads, that many fill 132 SMs.
inline constexpr int kSplitsAtOnce = 17;

inline constexpr int kMaxPersistentRows = 8;
inline constexpr int kPrefillItemTokens = 128;

/// The pages that a request has once some tokens have joined it.
template <typename Tokens>
int pages_of(const Tokens& tokens) {
  return ceil_div(tokens.position + tokens.count, kPageTokens);
}

/// Consecutive tokens of a longer segment.
struct PrefillItem {
  int row = 0;
  int count = 0;
};

/// All that kernel launches depend on: steps of one shape can replay one graph.
struct StepShape {
  /// They come first: the rows of one-token segments, or all of a step that verifies.
  int decode_rows = 0;
  int rows = 0;
  int samples = 0;
  int decode_items = 0;
  int prefill_items = 0;
  /// Whether decode rows attend to each other.
  bool verifies = false;
  /// A few tokens decode over little context, so the hand-overs between kernels weigh, and a chain can take the step.
  bool persistent = false;

  auto operator<=>(const StepShape&) const = default;
};

struct StepTables {
  SampleRequest* samples = nullptr;
  TokenRow* rows = nullptr;
  DecodeItem* decode_items = nullptr;
  PrefillItem* prefill_items = nullptr;
  int* pages = nullptr;
};

class StepLayout {
 public:
  struct SplitTargets {
    /// The decode items that keep the GPU busy. A step with much context gets more.
    int items = 0;
    /// Those that give each block of a chain one, or 0 if no step is to be brief.
    int persistent_items = 0;
  };

  /// No layer sees more than `window` tokens, unless that is 0.
  StepLayout(const BackendOptions& options, SplitTargets targets, int window = 0);

  /// No step's shape exceeds this in any field.
  [[nodiscard]] StepShape largest() const;
  [[nodiscard]] std::size_t max_bytes() const;

  /// A step that only decodes is padded to one of a few sizes.
  [[nodiscard]] StepShape shape_of(const Step& step) const;
  /// Where the tables of such a step lie in a block.
  [[nodiscard]] static StepTables locate(const StepShape& shape, std::byte* block);
  /// Returns the bytes used. Without tokens, the step's rows get token 0.
  std::size_t write(const Step& step, const StepShape& shape, std::byte* block) const;

 private:
  [[nodiscard]] int visible_pages(int position) const;
  /// The pages that each decode row sees.
  [[nodiscard]] std::vector<int> decoded_pages(const Step& step) const;
  [[nodiscard]] int most_items() const { return 4 * targets_.items; }
  [[nodiscard]] int splits_of(int pages, std::int64_t total_pages, bool persistent) const;

  BackendOptions options_;
  SplitTargets targets_;
  int window_;
};

}  // namespace halfweight::gpu
