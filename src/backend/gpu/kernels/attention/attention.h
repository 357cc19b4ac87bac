// Attention over the paged cache, from the partial sums of the qkv GEMM to the input of the output projection.
#pragma once

#include <compare>

#include "backend/gpu/kernels/common/step_tables.h"
#include "backend/gpu/kernels/gemm/partial_sums.h"
#include "backend/gpu/runtime/context.h"

namespace halfweight::gpu {

inline constexpr int kMaxHeadDim = 256;
/// A team is the query heads, all of one KV head, that a block takes together. Tensor cores take eight at once.
inline constexpr int kTeamHeads = 8;

/// Where keys and values lie in one layer's cache, which is [page][kv head][key, value][token][pitch]. A head page is
/// one KV head's part of a page. Kernels go through `KvCache`, which adds storing and loading.
struct CacheLayout {
  int kv_heads = 0;
  int head_dim = 0;

  [[nodiscard]] HALFWEIGHT_SHARED int pitch() const { return pitch_of(head_dim); }
  [[nodiscard]] HALFWEIGHT_SHARED int key_to_value() const { return kPageTokens * pitch(); }
  [[nodiscard]] HALFWEIGHT_SHARED int head_page_values() const { return 2 * kPageTokens * pitch(); }
  [[nodiscard]] std::int64_t page_values() const { return std::int64_t{kv_heads} * head_page_values(); }
  [[nodiscard]] HALFWEIGHT_SHARED int head_page(int page, int kv_head) const { return (page * kv_heads) + kv_head; }
  [[nodiscard]] HALFWEIGHT_SHARED std::int64_t start(int head_page) const {
    return std::int64_t{head_page} * head_page_values();
  }
  /// From the start of a head page to the key of a position.
  [[nodiscard]] HALFWEIGHT_SHARED std::int64_t key_offset(int position) const {
    return std::int64_t{position % kPageTokens} * pitch();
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
  [[nodiscard]] HALFWEIGHT_SHARED CacheLayout cache_layout() const { return {kv_heads, head_dim}; }
  /// The size of one split's result for one team: for each head, the weighted sum of values, its shift and its weight.
  [[nodiscard]] constexpr int partial_floats() const { return kTeamHeads * (padded_dim() + 4); }
  [[nodiscard]] std::size_t mailbox_floats(int decode_items) const {
    return static_cast<std::size_t>(decode_items) * teams() * partial_floats();
  }

  auto operator<=>(const HeadShape&) const = default;
};

struct AttentionArguments {
  HeadShape shape;
  DType dtype = DType::kBFloat16;
  int window = 0;
  /// See `Techniques`.
  bool unified_softmax = true;
  StepTables tables;

  /// The sums of q, k and v, each padded to its pitch.
  PartialSums qkv;
  /// The weights of the RMSNorms that are applied to each head, or null.
  const float* query_norm = nullptr;
  const float* key_norm = nullptr;
  float query_epsilon = 0;
  float key_epsilon = 0;
  /// See `Rope`.
  const float* rope_frequencies = nullptr;
  int rope_pairs = 0;
  bool rope_adjacent = false;
  float rope_scale = 1;

  Half* cache = nullptr;
  int cache_pages = 0;
  /// See `Attention`.
  float scale_dim = 0;
  /// Scratch: [token][head][pitch_of(head_dim)].
  Half* queries = nullptr;
  /// Through these the splits of a context send their results to the block that merges them.
  float* mailboxes = nullptr;
  /// Counts the heads that had to be recomputed with a running maximum.
  unsigned long long* fallbacks = nullptr;
  /// [token][pitch_of(heads * head_dim)].
  Half* out = nullptr;
};

/// Launches decode attention for the step's decode items, and prefill attention for its prefill items.
void launch_attention(const AttentionArguments& args, const StepShape& step, Stream stream);

// Each kernel set defines these two beside its kernels.
template <KernelSet>
void launch_decode_attention(const AttentionArguments& args, const StepShape& step, Stream stream);
template <KernelSet>
void launch_prefill_attention(const AttentionArguments& args, const StepShape& step, Stream stream);

/// Calls `body.template operator()<DType, padded_dim>()`.
template <typename Body>
void with_head_type(const AttentionArguments& args, const Body& body) {
  const auto with_size = [&]<DType T>() {
    if (args.shape.padded_dim() == 64) return body.template operator()<T, 64>();
    if (args.shape.padded_dim() == 128) return body.template operator()<T, 128>();
    return body.template operator()<T, kMaxHeadDim>();
  };
  if (args.dtype == DType::kBFloat16) return with_size.template operator()<DType::kBFloat16>();
  return with_size.template operator()<DType::kFloat16>();
}

}  // namespace halfweight::gpu
