// The decoder of the grouped codecs: format/grouped_decoding.h, with the GPU's instructions. One warp runs it.
#pragma once

#include <type_traits>

#include "backend/gpu/kernels/gemm/slot_decoder.cuh"
#include "backend/gpu/kernels/gemm/word_decoder.cuh"
#include "format/grouped_decoding.h"

namespace halfweight::gpu {

template <DType T>
struct GroupedInstructions {
  template <typename Value>
  static __device__ Value load(u32 address) {
    return shared_at<Value>(address);
  }
  static __device__ u32 and_or(u32 a, u32 b, u32 c) { return gpu::and_or(a, b, c); }
  static __device__ u32 permute(u32 a, u32 b, u32 selector) { return gpu::permute(a, b, selector); }
  static __device__ u32 both(u32 pair, int half) { return repeat_half(pair, half); }
  static __device__ u32 fma(u32 a, u32 b, u32 c) { return fma_pair<T>(a, b, c); }
};

template <format::Mask M, format::ValueCode V, DType T>
class GroupedDecoder {
 public:
  using Word = std::conditional_t<M == format::Mask::kTwoFour, SparseWord<1>, DenseWord>;
  static constexpr int kScratchBytes = 0;
  static __device__ u32 prepare(u32 scratch) { return scratch; }

  __device__ __forceinline__ GroupedDecoder(u32 tile, int strip, u32 /*scratch*/, format::GroupLayout layout)
      : decoding_(tile, strip, lane_index(), layout) {}

  __device__ __forceinline__ void decode(int word, Word& a) const {
    if constexpr (M == format::Mask::kTwoFour) {
      a.metadata[0] = decoding_.metadata(word);
      decoding_.decode(word, a.slots[0]);
    } else {
      decoding_.decode(word, a);
    }
  }

 private:
  format::GroupedDecoding<format::level_type_of(V), T, GroupedInstructions<T>, M> decoding_;
};

}  // namespace halfweight::gpu
