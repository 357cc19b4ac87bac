#include "backend/gpu/exec/step_layout.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <ranges>

namespace halfweight::gpu {
namespace {

// The fewest pages in a split that are worth a block, a second block on an SM, and a second round of merging.
constexpr int kMinSplitPages = 8;
constexpr int kSharedSmPages = 16;
constexpr int kLongSplitPages = 32;

/// Each count of items needs a graph of its own, so counts are rounded up a little. Empty items take time too.
int padded_items(int items) {
  return round_up(items, std::max(8, static_cast<int>(std::bit_floor<unsigned>(items)) / 4));
}

std::int64_t sum(const std::vector<int>& pages) { return std::accumulate(pages.begin(), pages.end(), std::int64_t{0}); }

int padded_batch(int rows) {
  if (rows <= kMaxPersistentRows) return rows;  // The persistent kernel would wait for ever on padding.
  return round_up(rows, rows <= 64 ? 8 : 32);
}

/// Whether sample i is for row i, or there are no samples. norm/normalize.cuh says why the persistent kernel needs
/// that.
bool samples_are_rows(const Step& step) {
  return step.samples.empty() ||
         std::ranges::equal(step.samples, std::views::iota(0, static_cast<int>(step.segments.size())), {},
                            &SampleRequest::row);
}

bool decodes(const Step& step, const Segment& segment) { return step.verifies || segment.count == 1; }

RowKind kind_of(const Step& step, const Segment& segment, int index) {
  if (decodes(step, segment)) return RowKind::kDecode;
  return index + 1 == segment.count ? RowKind::kLastOfPrefill : RowKind::kPrefill;
}

std::size_t fixed_bytes(const StepShape& shape) {
  return (shape.samples * sizeof(SampleRequest)) + (shape.rows * sizeof(TokenRow)) +
         (shape.decode_items * sizeof(DecodeItem)) + (shape.prefill_items * sizeof(PrefillItem));
}

}  // namespace

StepLayout::StepLayout(const BackendOptions& options, SplitTargets targets, int window)
    : options_(options), targets_(targets), window_(window) {}

StepShape StepLayout::largest() const {
  const int batch = padded_batch(std::max(options_.max_slots, options_.max_verified_tokens));
  return {.rows = std::max(options_.max_tokens, batch),
          .samples = std::max(options_.max_samples, batch),
          .decode_items = padded_items(batch + std::max(most_items(), targets_.persistent_items)),
          .prefill_items = options_.max_slots + (options_.max_tokens / kPrefillItemTokens),
          .verifies = options_.max_verified_tokens > 0,
          .persistent = targets_.persistent_items > 0};
}

std::size_t StepLayout::max_bytes() const {
  return fixed_bytes(largest()) + (sizeof(int) * options_.max_slots * ceil_div(options_.max_positions, kPageTokens));
}

StepShape StepLayout::shape_of(const Step& step) const {
  const std::vector<int> pages = decoded_pages(step);
  StepShape shape{.samples = static_cast<int>(step.samples.size()), .verifies = step.verifies};
  for (const Segment& segment : step.segments) {
    if (!decodes(step, segment)) shape.prefill_items += ceil_div(segment.count, kPrefillItemTokens);
    shape.rows += segment.count;
  }
  if (shape.prefill_items == 0) {
    shape.rows = padded_batch(shape.rows);
    if (shape.samples > 0) shape.samples = std::max(shape.samples, shape.rows);
  }
  const std::int64_t total = sum(pages);
  shape.persistent = shape.prefill_items == 0 && !step.verifies && shape.rows <= kMaxPersistentRows &&
                     samples_are_rows(step) && total < 2 * targets_.persistent_items * kLongSplitPages;
  // A token whose share of the items is less than one still gets one.
  if (shape.persistent) {
    shape.decode_items = targets_.persistent_items + shape.rows - 1;
  } else {
    for (const int each : pages) shape.decode_items += splits_of(each, total, false);
    shape.decode_items = padded_items(shape.decode_items);
  }
  return shape;
}

StepTables StepLayout::locate(const StepShape& shape, std::byte* block) {
  StepTables tables{.samples = reinterpret_cast<SampleRequest*>(block)};
  tables.rows = reinterpret_cast<TokenRow*>(tables.samples + shape.samples);
  tables.decode_items = reinterpret_cast<DecodeItem*>(tables.rows + shape.rows);
  tables.prefill_items = reinterpret_cast<PrefillItem*>(tables.decode_items + shape.decode_items);
  tables.pages = reinterpret_cast<int*>(tables.prefill_items + shape.prefill_items);
  return tables;
}

int StepLayout::visible_pages(int position) const {
  const int pages = (position / kPageTokens) + 1;
  return window_ > 0 ? std::min(pages, ceil_div(window_, kPageTokens) + 1) : pages;
}

std::vector<int> StepLayout::decoded_pages(const Step& step) const {
  std::vector<int> pages;
  for (const Segment& segment : step.segments) {
    if (!decodes(step, segment)) break;
    for (int i = 0; i < segment.count; ++i) pages.push_back(visible_pages(segment.position + i));
  }
  return pages;
}

/// Gives each token a share of the items by its length, so that one long context among short ones is spread too.
/// Shares round down, since items past the last block that fits would wait for a second round.
int StepLayout::splits_of(int pages, std::int64_t total_pages, bool persistent) const {
  const auto share = [&](int items, int most) {
    const int merged = std::max(kSplitsAtOnce, pages / kLongSplitPages);
    return std::max(1, std::min({static_cast<int>(std::int64_t{pages} * items / total_pages), most, merged}));
  };
  const int single = share(persistent ? targets_.persistent_items : targets_.items, ceil_div(pages, kMinSplitPages));
  int doubled = share(2 * targets_.items, pages / kSharedSmPages);
  // With a few more contexts than SMs, most SMs would idle at the end unless the contexts are split further.
  if (doubled == 1 && share(5 * targets_.items / 2, pages) > 1) doubled = share(most_items(), pages / kSharedSmPages);
  return !persistent && 2 * doubled >= 3 * single ? doubled : single;
}

std::size_t StepLayout::write(const Step& step, const StepShape& shape, std::byte* block) const {
  const StepTables tables = locate(shape, block);
  std::fill(std::ranges::copy(step.samples, tables.samples).out, tables.samples + shape.samples,
            SampleRequest{.slot = -1});
  std::fill_n(tables.rows, shape.rows, TokenRow{});
  std::fill_n(tables.decode_items, shape.decode_items, DecodeItem{});
  std::fill_n(tables.prefill_items, shape.prefill_items, PrefillItem{});

  PrefillItem* item = tables.prefill_items;
  int row = 0;
  int pages = 0;
  for (const Segment& segment : step.segments) {
    for (int i = 0; i < segment.count; ++i, ++row) {
      if (!decodes(step, segment) && i % kPrefillItemTokens == 0) {
        *item++ = {.row = row, .count = std::min(kPrefillItemTokens, segment.count - i)};
      }
      tables.rows[row] = {.token = step.tokens.empty() ? 0 : step.tokens[row],
                          .slot = segment.slot,
                          .position = segment.position + i,
                          .pages = pages,
                          .kind = kind_of(step, segment, i)};
    }
    std::ranges::copy(segment.pages.first(pages_of(segment)), tables.pages + pages);
    pages += pages_of(segment);
  }

  const std::vector<int> visible = decoded_pages(step);
  const std::int64_t total = sum(visible);
  DecodeItem* decode_item = tables.decode_items;
  for (row = 0; row < std::ssize(visible); ++row) {
    const int splits = splits_of(visible[row], total, shape.persistent);
    for (int split = 0; split < splits; ++split)
      *decode_item++ = {.row = row, .split = split, .splits = splits, .token = tables.rows[row]};
  }
  return fixed_bytes(shape) + (pages * sizeof(int));
}

}  // namespace halfweight::gpu
