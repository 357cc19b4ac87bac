#include "backend/gpu/exec/step_layout.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>
#include <ranges>

namespace halfweight::gpu {
namespace {

// The fewest pages in a split that are worth a block, a second block on an SM, and a second round of merging.
constexpr int kMinSplitPages = 8;
constexpr int kSharedSmPages = 16;
constexpr int kLongSplitPages = 32;
/// Unless a prompt or a draft follows this many cached tokens, its splits would not pay for the kernel that merges
/// them.
constexpr int kMinSplitContext = 256;
/// A 16-bit copy of an FP8 cache pays if the step's tiles of queries read each key this many times on average.
constexpr int kMinReadsToWiden = 5;
/// The copy has room for one context of this length, beside the step's other prompts.
constexpr int kLongestWidenedContext = 1 << 17;

/// Each count of items needs a graph of its own, so counts are rounded up a little. Empty items take time too.
int padded_items(int items) {
  return round_up(items, std::max(8, static_cast<int>(std::bit_floor<unsigned>(items)) / 4));
}

std::int64_t total_pages(const auto& rows) {
  return std::transform_reduce(rows.begin(), rows.end(), std::int64_t{0}, std::plus{},
                               [](const auto& row) { return row.pages; });
}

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

std::size_t fixed_bytes(const StepShape& shape) {
  return (shape.samples * sizeof(SampleRequest)) + (shape.rows * sizeof(TokenRow)) +
         (shape.decode_items * sizeof(DecodeItem)) + PrefillTables::fixed_bytes(shape);
}

}  // namespace

StepLayout::StepLayout(const DeviceInfo& device, const BackendOptions& options, const Layers& layers,
                       SplitTargets targets)
    : options_(options),
      layers_(layers),
      targets_(targets),
      multiprocessors_(device.multiprocessors),
      is_portable_(device.kernel_set == KernelSet::kPortable) {}

StepShape StepLayout::largest() const {
  const int batch = padded_batch(std::max(options_.max_slots, options_.max_verified_tokens));
  return {.rows = std::max(options_.max_tokens, batch),
          .samples = std::max(options_.max_samples, batch),
          .decode_items = padded_items(batch + std::max(most_items(), targets_.persistent_items)),
          .prefill_blocks = multiprocessors_,
          .widened_pages = widened_pages(),
          .merges = !is_portable_,
          .persistent = targets_.persistent_items > 0};
}

std::size_t StepLayout::max_bytes() const {
  const HeadShape& heads = layers_.heads;
  const std::size_t tiles =
      heads.kv_heads * (options_.max_slots + (std::size_t{1} * options_.max_tokens * heads.group() / kTileQueries));
  // Each block may add an item by a split, and one item's room is lost after the page tables.
  return fixed_bytes(largest()) + (sizeof(PrefillItem) * (tiles + multiprocessors_ + 1)) +
         (sizeof(int) * layers_.page_tables * options_.max_slots * ceil_div(options_.max_positions, kPageTokens));
}

StepShape StepLayout::shape_of(const Step& step, std::vector<Decoded>& decoded) const {
  StepShape shape{.samples = static_cast<int>(step.samples.size())};
  for (const Segment& segment : step.segments) {
    shape.rows += segment.count;
    if (decodes(step, segment)) continue;
    shape.prefill_blocks = multiprocessors_;
    shape.merges = shape.merges || (!is_portable_ && segment.position >= kMinSplitContext);
  }
  if (widens(step)) shape.widened_pages = widened_pages();
  if (shape.prefill_blocks == 0 || step.verifies) {
    shape.rows = padded_batch(shape.rows);
    if (shape.samples > 0) shape.samples = std::max(shape.samples, shape.rows);
  }
  shape.persistent = shape.prefill_blocks == 0 && !step.verifies && shape.rows <= kMaxPersistentRows &&
                     samples_are_rows(step) && total_pages(decoded) < 2 * targets_.persistent_items * kLongSplitPages;
  split(decoded, shape.persistent);
  for (const Decoded& each : decoded) shape.decode_items += each.splits;
  // A token whose share of the items is less than one still gets one.
  shape.decode_items = shape.persistent ? targets_.persistent_items + shape.rows - 1 : padded_items(shape.decode_items);
  return shape;
}

StepTables StepLayout::locate(const StepShape& shape, std::byte* block) const {
  StepTables tables{.samples = reinterpret_cast<SampleRequest*>(block), .page_stride = layers_.page_tables};
  tables.rows = reinterpret_cast<TokenRow*>(tables.samples + shape.samples);
  tables.decode_items = reinterpret_cast<DecodeItem*>(tables.rows + shape.rows);
  tables.prefill = reinterpret_cast<int*>(tables.decode_items + shape.decode_items);
  tables.pages = reinterpret_cast<int*>(block + fixed_bytes(shape));
  return tables;
}

bool StepLayout::decodes(const Step& step, const Segment& segment) const {
  return segment.count == 1 || (step.verifies && is_portable_);
}

int StepLayout::prefill_pages(const Step& step) const {
  int pages = 0;
  for (const Segment& segment : step.segments) pages += decodes(step, segment) ? 0 : pages_of(segment);
  return pages;
}

int StepLayout::widened_pages() const {
  if (layers_.cache != CacheType::kFp8 || layers_.window > 0 || is_portable_) return 0;
  return ceil_div(std::min(options_.max_positions, kLongestWidenedContext) + (2 * options_.max_tokens), kPageTokens);
}

bool StepLayout::widens(const Step& step) const {
  const int pages = prefill_pages(step);
  if (pages == 0 || pages > widened_pages()) return false;
  std::int64_t reads = 0;
  for (const Segment& segment : step.segments) {
    const std::int64_t tiles = std::int64_t{segment.count} * layers_.heads.group() / kTileQueries;
    reads += decodes(step, segment) ? 0 : tiles * (segment.position + (segment.count / 2));
  }
  return reads >= std::int64_t{pages} * kPageTokens * kMinReadsToWiden;
}

int StepLayout::visible_pages(int position) const {
  const int pages = (position / kPageTokens) + 1;
  return layers_.window > 0 ? std::min(pages, ceil_div(layers_.window, kPageTokens) + 1) : pages;
}

std::vector<StepLayout::Decoded> StepLayout::decoded_rows(const Step& step) const {
  std::vector<Decoded> rows;
  for (int row = 0; const Segment& segment : step.segments) {
    for (int i = 0; decodes(step, segment) && i < segment.count; ++i) {
      rows.push_back({.row = row + i, .pages = visible_pages(segment.position + i)});
    }
    row += segment.count;
  }
  return rows;
}

void StepLayout::split(std::vector<Decoded>& rows, bool persistent) const {
  const std::int64_t total = total_pages(rows);
  for (Decoded& row : rows) row.splits = splits_of(row.pages, total, persistent);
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

StepLayout::Written StepLayout::write(const Step& step, std::byte* block) const {
  std::vector<Decoded> decoded = decoded_rows(step);
  const StepShape shape = shape_of(step, decoded);
  const StepTables tables = locate(shape, block);
  std::fill(std::ranges::copy(step.samples, tables.samples).out, tables.samples + shape.samples,
            SampleRequest{.slot = -1});
  std::size_t bytes = write_rows(step, shape, tables);
  write_decode_items(std::move(decoded), shape, tables);
  if (shape.prefill_blocks > 0 && !is_portable_) bytes = write_prefill(step, shape, tables, bytes);
  return {shape, fixed_bytes(shape) + bytes};
}

std::size_t StepLayout::write_rows(const Step& step, const StepShape& shape, const StepTables& tables) const {
  int row = 0;
  int next_of_prefill = 0;
  int next_of_decode = prefill_pages(step);
  for (const Segment& segment : step.segments) {
    const RowKind kind = decodes(step, segment) ? RowKind::kDecode : RowKind::kPrefill;
    int& pages = kind == RowKind::kDecode ? next_of_decode : next_of_prefill;
    for (int i = 0; i < segment.count; ++i, ++row) {
      tables.rows[row] = {.token = step.tokens.empty() ? 0 : step.tokens[row],
                          .slot = segment.slot,
                          .position = segment.position + i,
                          .pages = pages,
                          .kind = kind};
    }
    if (kind == RowKind::kPrefill) tables.rows[row - 1].kind = RowKind::kLastOfPrefill;
    for (int group = 0; group < layers_.page_tables; ++group) {
      int* to = row_at(tables.pages, pages, tables.page_stride) + group;
      for (const int page : segment.table(group).first(pages_of(segment))) *to = page, to += tables.page_stride;
    }
    pages += pages_of(segment);
  }
  std::fill(tables.rows + row, tables.rows + shape.rows, TokenRow{});
  return sizeof(int) * next_of_decode * tables.page_stride;
}

void StepLayout::write_decode_items(std::vector<Decoded> decoded, const StepShape& shape, const StepTables& tables) {
  // Blocks start in this order, so the kernel ends with short ones.
  std::ranges::stable_sort(decoded, std::greater{}, [](const Decoded& each) { return each.pages / each.splits; });
  DecodeItem* item = tables.decode_items;
  for (const Decoded& each : decoded) {
    for (int index = 0; index < each.splits; ++index) {
      *item++ = {.row = each.row, .split = index, .splits = each.splits, .token = tables.rows[each.row]};
    }
  }
  std::fill(item, tables.decode_items + shape.decode_items, DecodeItem{});
}

std::size_t StepLayout::write_prefill(const Step& step, const StepShape& shape, const StepTables& tables,
                                      std::size_t page_table_bytes) const {
  std::vector<PrefillSegment> segments;
  for (int row = 0; const Segment& segment : step.segments) {
    if (!decodes(step, segment)) segments.push_back({.row = row, .token = tables.rows[row], .count = segment.count});
    row += segment.count;
  }
  const PrefillList list = list_prefill({.segments = segments,
                                         .kv_heads = layers_.heads.kv_heads,
                                         .group = layers_.heads.group(),
                                         .window = layers_.window,
                                         .blocks = shape.prefill_blocks,
                                         .may_split = shape.merges});
  const PrefillTables to(tables, shape);
  const auto first = static_cast<int>(ceil_div(page_table_bytes, sizeof(PrefillItem)));
  *to.counts = {.merges = static_cast<int>(list.merges.size()), .pages = prefill_pages(step)};
  std::ranges::copy(list.merges, to.merges);
  std::ranges::transform(list.starts, to.starts, [&](int start) { return first + start; });
  std::ranges::copy(list.items, to.items + first);
  return (first + list.items.size()) * sizeof(PrefillItem);
}

}  // namespace halfweight::gpu
