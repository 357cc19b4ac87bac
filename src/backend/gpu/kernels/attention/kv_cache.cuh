#pragma once

#include "backend/gpu/kernels/attention/attention.h"
#include "backend/gpu/kernels/common/primitives.cuh"
#ifndef HALFWEIGHT_PORTABLE
#include "backend/gpu/runtime/tensor_map.h"
#endif

namespace halfweight::gpu {

/// One layer's KV cache. All attention kernels address, store and load keys and values through it, so it is the only
/// device code that knows their type in memory. A piece is 16 bytes of a key or a value.
class KvCache {
 public:
  using Element = Half;

  HALFWEIGHT_SHARED explicit KvCache(const AttentionArguments& args) : args_(args), pitch_(layout().pitch()) {}

  /// The index of the head page that holds a position of the token's request.
  __device__ int head_page(const TokenRow& token, int position, int kv_head) const {
    const int page = args_.tables.pages[token.pages + (position / kPageTokens)];
    return layout().head_page(page, kv_head);
  }
  __device__ Element* key(const TokenRow& token, int position, int kv_head) const {
    const int index = head_page(token, position, kv_head);
    return args_.cache + layout().start(index) + layout().key_offset(position);
  }

  /// Stores two channels of a key (`which` is 0) or of its value (1). `at` points to those channels of the key.
  __device__ void store_pair(Element* at, int which, u32 pair) const {
    *reinterpret_cast<u32*>(row_at(at, which * kPageTokens, pitch_)) = pair;
  }

  /// A block of `threads` zeroes the values that follow this key's in its page.
  __device__ __forceinline__ void clear_later_values(Element* key, int position, int threads) const {
    const int pieces = pitch_ / 8;
    auto* rest = reinterpret_cast<uint4*>(key) + ((kPageTokens + 1) * pieces);
    const int count = (kPageTokens - 1 - (position % kPageTokens)) * pieces;
    for (auto i = static_cast<int>(threadIdx.x); i < count; i += threads) rest[i] = uint4{};
  }

  /// These two load into registers: eight channels of a key, and two channels of that key's value.
  __device__ uint4 load_key(const Element* key, int channel) const {
    return *reinterpret_cast<const uint4*>(key + channel);
  }
  __device__ u32 load_value(const Element* key, int channel) const {
    return *reinterpret_cast<const u32*>(key + layout().key_to_value() + channel);
  }

#ifndef HALFWEIGHT_PORTABLE
  // The rest copies asynchronously into shared memory. A piece that is not `wanted` arrives as zeros.

  __device__ bool has_piece(int piece) const { return piece * 8 < pitch_; }

  __device__ void copy_key_piece(u32 to, const Element* key, unsigned piece) const {
    const bool wanted = piece * 8 < pitch_;
    copy_16(to, key + (wanted ? piece * 8 : 0), wanted ? 16 : 0);
  }

  /// Where a piece of a head page's first row lies. Past the pitch it gives the last piece, to keep the address valid.
  __device__ const Element* first_piece(int page, int kv_head, int piece) const {
    return first_piece(layout().head_page(page, kv_head), piece);
  }
  __device__ const Element* first_piece(int head_page, int piece) const {
    return args_.cache + layout().start(head_page) + min(piece * 8, pitch_ - 8);
  }

  /// Copies the piece that is `row` rows below a `first_piece`. A head page's keys come first, and then its values.
  template <bool ReadOnce>
  __device__ void copy_piece(u32 to, const Element* first, int row, bool wanted) const {
    if constexpr (ReadOnce) return stream_16(to, first + (row * pitch_), wanted ? 16 : 0);
    copy_16(to, first + (row * pitch_), wanted ? 16 : 0);
  }

  /// For Hopper's bulk copies: each head page is a plane, and a box has the keys or the values of one.
  [[nodiscard]] CUtensorMap tensor_map() const {
    const Extent extent{pitch_, 2 * kPageTokens, args_.cache_pages * args_.shape.kv_heads};
    return map_boxes(args_.cache, extent, pitch_, kPageTokens);
  }
#endif

 private:
  [[nodiscard]] HALFWEIGHT_SHARED CacheLayout layout() const { return args_.shape.cache_layout(); }

  const AttentionArguments& args_;
  /// Read once: the compiler would load it from `args_` again after each asynchronous copy.
  int pitch_;
};

}  // namespace halfweight::gpu
