#include "backend/gpu/step_tables.h"

#include <algorithm>

#include "backend/gpu/runtime/knob.h"
#include "base/portable.h"

namespace halfweight::gpu {
namespace {

// A block of the decode kernel has a warp for each of this many pages; a smaller split would save no time.
constexpr int kMinSplitPages = 4;
// A second block on an SM, or a second round of merging, pays only for splits of this many pages.
constexpr int kLongSplitPages = 32;

int padded_batch(int rows) {
  if (rows <= kMaxBriefRows) return rows;  // A chain would wait for the results of padding.
  return round_up(rows, rows <= 64 ? 8 : 32);
}

int pages_of(const Segment& segment) { return ceil_div(segment.position + segment.count, kPageTokens); }

std::size_t fixed_bytes(const StepShape& shape) {
  return (shape.queries * sizeof(Query)) + (shape.rows * sizeof(TokenRow)) + (shape.decode_items * sizeof(DecodeItem)) +
         (shape.prefill_items * sizeof(PrefillItem));
}

}  // namespace

StepLayout::StepLayout(const BackendOptions& options, int wave_items, int window)
    : options_(options), wave_items_(wave_items), window_(window) {}

StepShape StepLayout::largest() const {
  const int batch = padded_batch(std::max(options_.max_slots, options_.max_verified_tokens));
  return {.decode_rows = batch,
          .rows = std::max(options_.max_tokens, batch),
          .queries = std::max(options_.max_queries, batch),
          .decode_items = batch + (2 * wave_items_),
          .prefill_items = options_.max_slots + (options_.max_tokens / kPrefillItemTokens)};
}

std::size_t StepLayout::max_bytes() const {
  return fixed_bytes(largest()) + (sizeof(int) * options_.max_slots * ceil_div(options_.max_positions, kPageTokens));
}

StepShape StepLayout::shape_of(const Step& step) const {
  StepShape shape{.queries = static_cast<int>(step.queries.size()), .verifies = step.verifies};
  std::int64_t pages = 0;
  for (const Segment& segment : step.segments) {
    if (step.verifies || (segment.count == 1 && shape.prefill_items == 0)) {
      shape.decode_rows += segment.count;
      for (int i = 0; i < segment.count; ++i) pages += visible_pages(segment.position + i);
    } else {
      shape.prefill_items += ceil_div(segment.count, kPrefillItemTokens);
    }
    shape.rows += segment.count;
  }
  const int items = shared_items(pages);
  if (shape.prefill_items == 0) {
    shape.rows = shape.decode_rows = padded_batch(shape.rows);
    if (shape.queries > 0) shape.queries = std::max(shape.queries, shape.rows);
  }
  shape.brief = shape.prefill_items == 0 && !step.verifies && shape.rows <= kMaxBriefRows && items == wave_items_;
  // Rounding a token's share of the wave adds less than one item.
  if (shape.decode_rows > 0) shape.decode_items = shape.decode_rows + items - (shape.decode_rows == 1 ? 1 : 0);
  return shape;
}

StepTables StepLayout::locate(const StepShape& shape, std::byte* block) {
  StepTables tables{.queries = reinterpret_cast<Query*>(block)};
  tables.rows = reinterpret_cast<TokenRow*>(tables.queries + shape.queries);
  tables.decode_items = reinterpret_cast<DecodeItem*>(tables.rows + shape.rows);
  tables.prefill_items = reinterpret_cast<PrefillItem*>(tables.decode_items + shape.decode_items);
  tables.pages = reinterpret_cast<int*>(tables.prefill_items + shape.prefill_items);
  return tables;
}

int StepLayout::visible_pages(int position) const {
  const int pages = (position / kPageTokens) + 1;
  return window_ > 0 ? std::min(pages, ceil_div(window_, kPageTokens) + 1) : pages;
}

int StepLayout::shared_items(std::int64_t pages) const {
  return pages >= std::int64_t{2} * wave_items_ * knob("LONG", kLongSplitPages) ? 2 * wave_items_ : wave_items_;
}

/// Gives each token a share of the wave by its length, so that one long context among short ones is spread too.
void StepLayout::split_contexts(int rows, bool brief, const StepTables& tables) const {
  DecodeItem* items = tables.decode_items;
  std::int64_t total = 0;
  for (const TokenRow& token : std::span(tables.rows, rows)) total += visible_pages(token.position);
  const int shared = shared_items(total);
  for (int row = 0; row < rows; ++row) {
    const int pages = visible_pages(tables.rows[row].position);
    // In a chain, items past the wave would wait for a second round.
    const auto share = static_cast<int>(((std::int64_t{pages} * shared) + (brief ? 0 : total / 2)) / total);
    const int splits = std::clamp(
        share, 1, std::max(std::min(ceil_div(pages, knob("MINSPLIT", kMinSplitPages)), kSplitsAtOnce), pages / kLongSplitPages));
    for (int split = 0; split < splits; ++split)
      *items++ = {.row = row, .split = split, .splits = splits, .token = tables.rows[row]};
  }
}

std::size_t StepLayout::write(const Step& step, const StepShape& shape, std::byte* block) const {
  const StepTables tables = locate(shape, block);
  std::fill(std::ranges::copy(step.queries, tables.queries).out, tables.queries + shape.queries, Query{.slot = -1});
  std::fill_n(tables.rows, shape.rows, TokenRow{});
  std::fill_n(tables.decode_items, shape.decode_items, DecodeItem{});

  PrefillItem* item = tables.prefill_items;
  int row = 0;
  int pages = 0;
  for (const Segment& segment : step.segments) {
    for (int i = 0; i < segment.count; ++i, ++row) {
      if (row >= shape.decode_rows && i % kPrefillItemTokens == 0) {
        *item++ = {.row = row, .count = std::min(kPrefillItemTokens, segment.count - i)};
      }
      tables.rows[row] = {.token = step.tokens.empty() ? 0 : step.tokens[row],
                          .slot = segment.slot,
                          .position = segment.position + i,
                          .pages = pages};
    }
    std::ranges::copy(segment.pages.first(pages_of(segment)), tables.pages + pages);
    pages += pages_of(segment);
  }
  split_contexts(std::min(row, shape.decode_rows), shape.brief, tables);
  return fixed_bytes(shape) + (pages * sizeof(int));
}

}  // namespace halfweight::gpu
