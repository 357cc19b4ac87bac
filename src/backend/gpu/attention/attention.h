// Attention over the paged cache, from the qkv product to the input of the output projection.
#pragma once

#include <algorithm>

#include "backend/gpu/linear/product.h"
#include "backend/gpu/runtime/cuda.h"
#include "backend/gpu/step_tables.h"

namespace halfweight::gpu {

inline constexpr int kMaxHeadDim = 256;
/// The query heads that one block takes together: the narrow side of a tensor-core instruction.
inline constexpr int kTeamHeads = 8;

/// One layer's cache is [page][kv head][key, value][token][pitch_of(head_dim)].
struct HeadShape {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;

  [[nodiscard]] HALFWEIGHT_SHARED int group() const { return heads / kv_heads; }
  /// A team is up to `kTeamHeads` query heads that share a KV head.
  [[nodiscard]] HALFWEIGHT_SHARED int teams_per_group() const { return ceil_div(group(), +kTeamHeads); }
  [[nodiscard]] HALFWEIGHT_SHARED int teams() const { return kv_heads * teams_per_group(); }
  /// The head size that the kernels are compiled for.
  [[nodiscard]] int padded_dim() const { return head_dim <= 64 ? 64 : round_up(head_dim, 128); }
  [[nodiscard]] HALFWEIGHT_SHARED int head_page_values() const { return 2 * kPageTokens * pitch_of(head_dim); }
  [[nodiscard]] std::int64_t page_values() const { return std::int64_t{kv_heads} * head_page_values(); }
  /// One decode item's scratch for one team: sums of values, and for each head its largest score and total weight.
  [[nodiscard]] int partial_floats() const { return kTeamHeads * (padded_dim() + 2); }
};

struct AttentionArguments {
  HeadShape shape;
  DType dtype = DType::kBFloat16;
  int window = 0;
  StepTables tables;

  /// q, k and v, each padded to its pitch.
  Product qkv;
  /// RMSNorm weights for each head, or null.
  const float* query_norm = nullptr;
  const float* key_norm = nullptr;
  float query_epsilon = 0;
  float key_epsilon = 0;
  const float* rope_frequencies = nullptr;
  float rope_scale = 1;

  Half* cache = nullptr;
  /// Scratch: [token][head][pitch_of(head_dim)].
  Half* queries = nullptr;
  /// [decode item][team][partial_floats]; zero between launches.
  float* partials = nullptr;
  /// [token][pitch_of(heads * head_dim)].
  Half* out = nullptr;
};

/// The rows before `decode_rows`.
void launch_decode_attention(const AttentionArguments& args, const StepShape& step, cudaStream_t stream);
/// The others.
void launch_prefill_attention(const AttentionArguments& args, const StepShape& step, cudaStream_t stream);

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
