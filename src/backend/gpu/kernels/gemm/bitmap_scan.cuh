// Finds where each lane's values lie in a bitmap's stream (format/tile.h), on Hopper's integer tensor cores.
//
// That is a prefix sum of mask bits over the lanes, for each step. Shuffles take about 30 instructions a word for it,
// and compete with the decoder's loads for shared memory. Three small matrix products take 9. A *quad* is four
// consecutive lanes, which hold one row or column of an operand between them.
//
// 1. With the quads' masks as columns, count each quad's non-zeros in each step.
// 2. Multiply those counts by a triangle of ones, which gives the non-zeros of all quads before a lane's own.
// 3. With the quads' masks as rows, add the non-zeros that lie before the lane's pivot within its quad.
//
// A lane gets two columns of two rows of each product. The operands are arranged so that these are the word's four
// steps: the second row stands for the next step, and the second column for the step after that.
#pragma once

#include "backend/gpu/kernels/common/ptx/integer_mma.cuh"
#include "backend/gpu/kernels/gemm/word_decoder.cuh"

namespace halfweight::gpu {

/// A lane's parts of the three constant operands.
class BitmapScan {
 public:
  __device__ __forceinline__ BitmapScan() {
    const int lane = fresh_lane_index();
    const int quad = lane / 4;
    const int part = lane % 4;
    const u32 step_bits = kFirstStepBits << (quad % 2 * 2);
    steps_ = {pinned(step_bits), pinned(step_bits << 1U)};
    const u32 earlier = (2 * part < quad ? 1U : 0U) + ((2 * part) + 1 < quad ? 0x100U : 0U);
    earlier_quads_ = {pinned(earlier), pinned(earlier << 16U)};
    // This lane's column of the third product goes to lane `quad / 2` of each quad.
    const u32 elements = part < quad / 2 ? ~0U : (part == quad / 2 ? kBeforePivot : 0U);
    before_pivot_ = pinned(step_bits & elements);
  }

  /// `mask` and `positions` are a word's.
  __device__ __forceinline__ StepStarts operator()(u32 mask, uint2 positions) const {
    u32 counts[4] = {};
    count_common_bits(counts, steps_, mask);
    const u32 bytes =
        multiply_add(multiply_add(counts[3], 0x100, counts[2]), 0x10000, multiply_add(counts[1], 0x100, counts[0]));
    u32 starts[4] = {positions.x, positions.y, positions.x >> 16U, positions.y >> 16U};
    count_common_bits(starts, {mask, mask >> 1U}, before_pivot_);
    multiply_bytes(starts, earlier_quads_, bytes);
    return {{starts[0], starts[2], starts[1], starts[3]}};
  }

 private:
  static constexpr u32 kFirstStepBits = 0x11111111;
  /// The mask bits of elements 4 to 7.
  static constexpr u32 kBeforePivot = 0xFFFF0000;

  /// Passes a value through a shuffle with itself, so that ptxas keeps it and does not compute it again for each tile.
  static __device__ u32 pinned(u32 value) { return from_partner(value, 0); }

  uint2 steps_;
  uint2 earlier_quads_;
  u32 before_pivot_;
};

/// Takes the place of a bitmap's `WordDecoder`. Its constructor scans the first `Early` words, so that a caller can
/// overlap that with other work; each of them holds four registers until it is decoded.
template <typename Decoder, int Early>
class TensorScanDecoder {
 public:
  using Word = DenseWord;
  static constexpr int kScratchBytes = 0;
  static __device__ u32 prepare(u32 scratch) { return scratch; }

  __device__ __forceinline__ TensorScanDecoder(u32 tile, int strip, const BitmapScan& scan)
      : decoder_(tile, strip, uint2{}), scan_(scan) {
#pragma unroll
    for (int word = 0; word < Early; ++word) starts_[word] = scan(decoder_.mask(word), decoder_.positions(word));
  }

  __device__ __forceinline__ void decode(int word, Word& a) const {
    decoder_.decode(word, a, word < Early ? starts_[word] : scan_(decoder_.mask(word), decoder_.positions(word)));
  }

 private:
  Decoder decoder_;
  BitmapScan scan_;
  StepStarts starts_[format::kWords];
};

}  // namespace halfweight::gpu
