// Attention over the paged cache, from the partial sums of the qkv GEMM to the input of the output projection.
#pragma once

#include <algorithm>
#include <compare>

#include "backend/gpu/kernels/attention/prefill_list.h"
#include "backend/gpu/kernels/gemm/partial_sums.h"
#include "backend/gpu/runtime/context.h"
#include "model/plan.h"

namespace halfweight::gpu {

inline constexpr int kMaxHeadDim = 256;
/// A team is the query heads, all of one KV head, that a block takes together. Tensor cores take eight at once.
inline constexpr int kTeamHeads = 8;

/// Where keys and values lie in one layer's cache, which is [page][kv head][key, value][token][pitch]. A head page is
/// one KV head's part of a page. In an FP8 cache those are levels, and after the last page come the codes of their
/// scales, as [page][kv head][key, value][token]. Kernels go through `KvCache`.
struct CacheLayout {
  static constexpr int kHeadPageRows = 2 * kPageTokens;

  int kv_heads = 0;
  int head_dim = 0;
  CacheType type = CacheType::kHalf;

  /// A row is a multiple of 16 bytes.
  [[nodiscard]] HALFWEIGHT_SHARED int pitch() const { return round_up(head_dim, type == CacheType::kFp8 ? 16 : 8); }
  [[nodiscard]] int page_scale_bytes() const { return type == CacheType::kFp8 ? kv_heads * kHeadPageRows : 0; }
  /// With the scales.
  [[nodiscard]] std::int64_t page_bytes() const {
    return (start(kv_heads) * (type == CacheType::kFp8 ? 1 : 2)) + page_scale_bytes();
  }
  [[nodiscard]] HALFWEIGHT_SHARED int head_page(int page, int kv_head) const { return (page * kv_heads) + kv_head; }
  /// The row of a head page that has the key (`which` is 0) or the value (1) of a position.
  static HALFWEIGHT_SHARED int row(int which, int position) { return (which * kPageTokens) + (position % kPageTokens); }
  /// The index of a head page's first channel.
  [[nodiscard]] HALFWEIGHT_SHARED std::int64_t start(int head_page) const {
    const int channels = kHeadPageRows * pitch();
    return std::int64_t{head_page} * channels;
  }
  /// The byte at which a head page's scales start, in an FP8 cache of this many pages.
  [[nodiscard]] HALFWEIGHT_SHARED std::int64_t scales(int pages, int head_page) const {
    return start(pages * kv_heads) + (std::int64_t{head_page} * kHeadPageRows);
  }
};

struct HeadShape {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;

  [[nodiscard]] HALFWEIGHT_SHARED int group() const { return heads / kv_heads; }
  [[nodiscard]] HALFWEIGHT_SHARED int teams_per_group() const { return ceil_div(group(), +kTeamHeads); }
  [[nodiscard]] HALFWEIGHT_SHARED int teams() const { return kv_heads * teams_per_group(); }
  /// The head size that the kernels are compiled for.
  [[nodiscard]] constexpr int padded_dim() const { return head_dim <= 64 ? 64 : round_up(head_dim, 128); }
  [[nodiscard]] HALFWEIGHT_SHARED CacheLayout cache_layout(CacheType type) const { return {kv_heads, head_dim, type}; }
  /// The size of one split's result for one team: for each head, the weighted sum of values, its shift and its weight.
  [[nodiscard]] constexpr int partial_floats() const { return kTeamHeads * (padded_dim() + 4); }
  [[nodiscard]] std::size_t mailbox_floats(int decode_items) const {
    return static_cast<std::size_t>(decode_items) * teams() * partial_floats();
  }
  /// The size of one split's result for one query of prefill attention.
  [[nodiscard]] constexpr int query_partial_floats() const { return padded_dim() + 8; }
  /// The room for those of a step.
  [[nodiscard]] std::size_t prefill_partial_floats(const StepShape& step) const {
    const std::size_t partials = step.merges ? kPartialsPerBlock * step.prefill_blocks : 0;
    return partials * kTileQueries * query_partial_floats();
  }
  /// The size of `AttentionArguments::scratch`, for steps up to the `largest`.
  [[nodiscard]] std::size_t scratch_floats(const StepShape& largest) const {
    const std::size_t copy = cache_layout(CacheType::kHalf).page_bytes() / sizeof(float) * largest.widened_pages;
    return std::max(prefill_partial_floats(largest) + copy, std::size_t{2} * largest.rows);
  }

  auto operator<=>(const HeadShape&) const = default;
};

struct AttentionArguments {
  HeadShape shape;
  DType dtype = DType::kBFloat16;
  CacheType cache_type = CacheType::kHalf;
  /// See `Techniques`. An FP8 cache always takes a running maximum.
  bool unified_softmax = true;
  bool norms_span_heads = false;
  int window = 0;
  StepTables tables;

  /// The sums of q, k and v, each padded to its pitch.
  PartialSums qkv;
  /// The weights of the RMSNorms of queries and keys, or null.
  const float* query_norm = nullptr;
  const float* key_norm = nullptr;
  float query_epsilon = 0;
  float key_epsilon = 0;
  /// See `Rope`.
  const float* rope_frequencies = nullptr;
  int rope_pairs = 0;
  bool rope_adjacent = false;
  float rope_scale = 1;

  void* cache = nullptr;
  int cache_pages = 0;
  /// See `Attention` for these five.
  float scale_dim = 0;
  float score_cap = 0;
  float query_growth = 0;
  int query_growth_period = 1;
  const float* sinks = nullptr;
  /// Scratch: [token][head][pitch_of(head_dim)].
  Half* queries = nullptr;
  /// First the scales of the norms that span heads, and later the partial results of prefill attention, followed by its
  /// `widened_pages`.
  float* scratch = nullptr;
  /// Through these the splits of a decoded token's context send their results to the block that merges them.
  float* mailboxes = nullptr;
  /// Counts the heads that had to be recomputed with a running maximum.
  unsigned long long* fallbacks = nullptr;
  /// [token][pitch_of(heads * head_dim)].
  Half* out = nullptr;

  [[nodiscard]] HALFWEIGHT_SHARED Half* query(int row, int head) const {
    return row_at(queries, (row * shape.heads) + head, pitch_of(shape.head_dim));
  }
  [[nodiscard]] HALFWEIGHT_SHARED Half* output(int row, int head) const {
    return row_at(out, row, pitch_of(shape.heads * shape.head_dim)) + (std::ptrdiff_t{head} * shape.head_dim);
  }
};

/// How many partial sums of the qkv GEMM a thread loads at once. A 6144-row matrix on 132 SMs has up to seven.
template <int D>
constexpr int kQkvDepth = D <= 128 ? 7 : 4;

/// Launches decode attention for the step's decode items, and prefill attention for its `PrefillList`.
void launch_attention(const AttentionArguments& args, const StepShape& step, Stream stream);

// Each kernel set defines these two beside its kernels.
template <KernelSet>
void launch_decode_attention(const AttentionArguments& args, const StepShape& step, Stream stream);
template <KernelSet>
void launch_prefill_attention(const AttentionArguments& args, const StepShape& step, Stream stream);

// These two take the rows of prefill attention if `prefills`, and else those of decode attention.

/// If the norms span heads, finds their scales.
void launch_span_scales(const AttentionArguments& args, int rows, bool prefills, Stream stream);
/// Does that too, then caches the rows' keys and values, and writes their `queries`.
void launch_build_heads(const AttentionArguments& args, int rows, bool prefills, Stream stream);

/// Calls `body.template operator()<padded_dim>()`.
template <typename Body>
void with_head_size(const HeadShape& shape, const Body& body) {
  if (shape.padded_dim() == 64) return body.template operator()<64>();
  if (shape.padded_dim() == 128) return body.template operator()<128>();
  return body.template operator()<kMaxHeadDim>();
}

/// Calls `body.template operator()<DType, padded_dim>()`.
template <typename Body>
void with_head_type(const AttentionArguments& args, const Body& body) {
  with_head_size(args.shape, [&]<int D>() {
    if (args.dtype == DType::kBFloat16) return body.template operator()<DType::kBFloat16, D>();
    return body.template operator()<DType::kFloat16, D>();
  });
}

}  // namespace halfweight::gpu
