// A warp's sums for its 16 rows of a `FlatTile`, on tensor cores or on CUDA cores.
//
// `add` takes a decoded word and the shared address of its box of x; both are in use until `await`. After `complete`,
// value i of a lane belongs to row lane / 4 + i / 2 % 2 * 8 and token i / 4 * 8 + lane % 4 * 2 + i % 2.
#pragma once

#include "backend/gpu/kernels/common/ptx/warpgroup.cuh"
#include "backend/gpu/kernels/gemm/decoder.cuh"

namespace halfweight::gpu {

/// Starts to add a decoded word, times its box of x, to the first `Tokens / 2` of a thread's `values`. A dense
/// word can be added in parts, each of the steps from `first` up to `end`.
template <DType T, int Tokens>
__device__ __forceinline__ void multiply_word(float* values, const DenseWord& a, u32 box, int first = 0,
                                              int end = format::kStepsPerWord) {
  begin_wgmmas();
#pragma unroll
  for (int j = first; j < end; ++j) {
    wgmma<T, Tokens>(values, a[j], swizzled_operand(box, j * format::kStepSize * int{sizeof(Half)}));
  }
  commit_wgmmas();
}

template <DType T, int Tokens, int Operands>
__device__ __forceinline__ void multiply_word(float* values, const SparseWord<Operands>& a, u32 box) {
  begin_wgmmas();
#pragma unroll
  for (int i = 0; i < Operands; ++i) {
    wgmma<T, Tokens, Operand::kFirstSparse>(values, a.slots[i][0], swizzled_operand(box, 0), a.metadata[i]);
    wgmma<T, Tokens, Operand::kSecondSparse>(values, a.slots[i][1], swizzled_operand(box, kSwizzleBytes / 2),
                                             a.metadata[i]);
  }
  commit_wgmmas();
}

template <DType T, int Tokens>
struct TensorSums {
  static constexpr int kValues = Tokens / 2;
  float values[kValues] = {};

  template <typename Word>
  __device__ __forceinline__ void add(const Word& a, u32 box) {
    multiply_word<T, Tokens>(values, a, box);
  }

  __device__ __forceinline__ void await() { await_wgmmas<0>(); }

  __device__ __forceinline__ void complete() { pin(values); }
};

template <DType T, int Tokens>
struct ScalarSums {
  static constexpr int kValues = 4;
  float values[kValues] = {};

  __device__ __forceinline__ void add(const DenseWord& a, u32 box) {
#pragma unroll
    for (int i = 0; i < Tokens * format::kStepsPerWord / 2; ++i) {
      const int token = i % Tokens;
      const int step = i / Tokens * 2;
      // With every row of the four matrices at one token, each lane gets the columns that it has of two steps.
      Fragment x;
      load_matrices(x, box + swizzled(token, (lane_index() / 8) + (2 * step)));
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const float2 weights = widen_pair<T>(a[step + (k / 4)][k % 4]);
        const float2 inputs = widen_pair<T>(x[k / 2]);
        float2& sum = pairs_[token][k % 2];
        sum = {fmaf(weights.x, inputs.x, sum.x), fmaf(weights.y, inputs.y, sum.y)};
      }
    }
  }

  __device__ __forceinline__ void await() {}

  __device__ __forceinline__ void complete() {
#pragma unroll
    for (int i = 0; i < Tokens * 2; ++i) {
      const int token = i / 2;
      const float total = lanes_total<1, 4>(pairs_[token][i % 2].x + pairs_[token][i % 2].y);
      if (lane_index() % 4 == token / 2) values[(i % 2 * 2) + (token % 2)] = total;
    }
  }

 private:
  float2 pairs_[Tokens][2] = {};
};

}  // namespace halfweight::gpu
