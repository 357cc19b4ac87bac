#pragma once

#include <type_traits>

#include "backend/gpu/kernels/attention/attention.h"
#include "backend/gpu/kernels/attention/fp8_levels.cuh"

namespace halfweight::gpu {

/// In the order in which a head page holds them.
inline constexpr int kKeyVector = 0;
inline constexpr int kValueVector = 1;

/// The page with this index in the page table of the token's request.
__device__ inline const int& page_at(const StepTables& tables, const TokenRow& token, int index) {
  return tables.pages[((token.pages + index) * tables.page_stride) + tables.page_table];
}

/// One layer's KV cache. All attention kernels address keys and values through it. A piece is 16 bytes of one of them.
template <CacheType C>
class KvCache {
 public:
  using Element = std::conditional_t<C == CacheType::kFp8, std::uint8_t, Half>;
  static constexpr int kPieceChannels = 16 / sizeof(Element);

  __device__ explicit KvCache(const AttentionArguments& args) : args_(args), pitch_(layout().pitch()) {}

  [[nodiscard]] __device__ int pitch() const { return pitch_; }

  __device__ int head_page(int page, int kv_head) const { return layout().head_page(page, kv_head); }
  /// The index of the head page that holds a position of the token's request.
  __device__ int head_page(const TokenRow& token, int position, int kv_head) const {
    return head_page(page_at(args_.tables, token, position / kPageTokens), kv_head);
  }

  /// The key or the value of a position, in the head page that holds it.
  __device__ Element* vector(int head_page, int which, int position) const {
    return start(head_page) + (CacheLayout::row(which, position) * pitch_);
  }
  /// The code of its `CacheScale`. Only an FP8 cache has one.
  __device__ std::uint8_t* scale(int head_page, int which, int position) const {
    return static_cast<std::uint8_t*>(args_.cache) + layout().scales(args_.cache_pages, head_page) +
           CacheLayout::row(which, position);
  }

#ifndef HALFWEIGHT_PORTABLE
  // The rest copies asynchronously into shared memory. A piece that is not `wanted` arrives as zeros.

  __device__ bool has_piece(int piece) const { return piece * kPieceChannels < pitch_; }

  /// Where a piece of a head page's first row lies. Past the pitch it gives the last piece, to keep the address valid.
  __device__ const Element* first_piece(int head_page, int piece) const {
    return start(head_page) + min(piece * kPieceChannels, pitch_ - kPieceChannels);
  }

  /// Copies the piece that is `row` rows below a `first_piece`.
  template <bool ReadOnce>
  __device__ void copy_piece(u32 to, const Element* first, int row, bool wanted) const {
    if constexpr (ReadOnce) return stream_16(to, first + (row * pitch_), wanted ? 16 : 0);
    copy_16(to, first + (row * pitch_), wanted ? 16 : 0);
  }

  /// Copies the codes of a head page's key scales or value scales. Those after the first `tokens` become zero.
  __device__ void copy_scales(u32 to, int head_page, int which, int tokens) const {
    copy_16(to, scale(head_page, which, 0), max(0, min(tokens, kPageTokens)));
  }
#endif

 private:
  [[nodiscard]] __device__ CacheLayout layout() const { return args_.shape.cache_layout(C); }
  __device__ Element* start(int head_page) const {
    return static_cast<Element*>(args_.cache) + layout().start(head_page);
  }

  const AttentionArguments& args_;
  /// Read once: the compiler would load it from `args_` again after each asynchronous copy.
  int pitch_;
};

}  // namespace halfweight::gpu
