// What kernels need to know about a step, in one block of memory that is uploaded before them.
#pragma once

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

}  // namespace halfweight::gpu
