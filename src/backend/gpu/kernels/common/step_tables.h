// What kernels need to know about a step, in one block of memory that is uploaded before them.
#pragma once

#include "backend/backend.h"
#include "base/portable.h"

namespace halfweight::gpu {

/// Which kernel attends for a row.
enum class RowKind : std::uint8_t {
  /// The row only fills the step up to its shape. It touches no cache, and attention writes no output for it.
  kPadding,
  kDecode,
  kPrefill,
  /// The last row of a segment that takes prefill attention.
  kLastOfPrefill,
};

struct TokenRow {
  /// The token's id, or `kLastDrawn`.
  Token token = 0;
  int slot = 0;
  int position = 0;
  /// Where the request's pages start in `StepTables::pages`.
  int pages = 0;
  RowKind kind = RowKind::kPadding;

  [[nodiscard]] HALFWEIGHT_SHARED bool prefills() const { return kind >= RowKind::kPrefill; }
};

HALFWEIGHT_SHARED inline Token token_id(const TokenRow& row, const Token* last_drawn) {
  return row.token == kLastDrawn ? last_drawn[row.slot] : row.token;
}

/// One split of a decoded token's context. A token's splits are consecutive, and an item that pads has no `splits`.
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

/// All that kernel launches depend on: steps of one shape can replay one graph.
struct StepShape {
  int rows = 0;
  int samples = 0;
  int decode_items = 0;
  /// The blocks of prefill attention, or 0 if no segment takes it.
  int prefill_blocks = 0;
  /// The room, in pages, for a 16-bit copy of the prompts' part of an FP8 cache, or 0 if the step makes no such copy.
  int widened_pages = 0;
  /// Whether prefill attention may split contexts, so that a kernel follows it to merge them.
  bool merges = false;
  /// Whether it takes the persistent kernel, which pays when a few tokens decode over little context.
  bool persistent = false;

  auto operator<=>(const StepShape&) const = default;
};

struct StepTables {
  SampleRequest* samples = nullptr;
  TokenRow* rows = nullptr;
  DecodeItem* decode_items = nullptr;
  /// See `PrefillTables`.
  int* prefill = nullptr;
  /// The page tables of the `CacheGroups` are interleaved, so the entries of one lie `page_stride` apart.
  int* pages = nullptr;
  int page_stride = 1;
  /// Which of them a layer's attention follows.
  int page_table = 0;
};

}  // namespace halfweight::gpu
