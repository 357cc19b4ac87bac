// The wide kernel's `wgmma`s, which are as wide as its chunk of tokens.
#pragma once

#include "backend/gpu/kernels/common/ptx/wgmma.cuh"
#include "backend/gpu/kernels/gemm/decoder.cuh"

namespace halfweight::gpu::wide {

#define HALFWEIGHT_D8(i) HALFWEIGHT_D4(i), HALFWEIGHT_D4((i) + 4)

/// `wgmma` for any multiple of 16 tokens above 128.
template <DType T, int N, Operand Kind = Operand::kPlain>
__device__ inline void any_wgmma(float* d, const Fragment& a, u64 b, u32 positions = 0) {
  if constexpr (N == 144) {
    HALFWEIGHT_WGMMA("144", "{" HALFWEIGHT_LIST64 ",%64,%65,%66,%67,%68,%69,%70,%71},{%72,%73,%74,%75},%76", "%78",
                     "%77", HALFWEIGHT_D32(0), HALFWEIGHT_D32(32), HALFWEIGHT_D8(64))
  } else if constexpr (N == 176) {
    HALFWEIGHT_WGMMA("176", "{" HALFWEIGHT_LIST80 ",%80,%81,%82,%83,%84,%85,%86,%87},{%88,%89,%90,%91},%92", "%94",
                     "%93", HALFWEIGHT_D32(0), HALFWEIGHT_D32(32), HALFWEIGHT_D16(64), HALFWEIGHT_D8(80))
  } else if constexpr (N == 208) {
    HALFWEIGHT_WGMMA("208", "{" HALFWEIGHT_LIST96 ",%96,%97,%98,%99,%100,%101,%102,%103},{%104,%105,%106,%107},%108",
                     "%110", "%109", HALFWEIGHT_D32(0), HALFWEIGHT_D32(32), HALFWEIGHT_D32(64), HALFWEIGHT_D8(96))
  } else if constexpr (N == 240) {
    HALFWEIGHT_WGMMA(
        "240", "{" HALFWEIGHT_LIST112 ",%112,%113,%114,%115,%116,%117,%118,%119},{%120,%121,%122,%123},%124", "%126",
        "%125", HALFWEIGHT_D32(0), HALFWEIGHT_D32(32), HALFWEIGHT_D32(64), HALFWEIGHT_D16(96), HALFWEIGHT_D8(112))
  } else {
    wgmma<T, N, Kind>(d, a, b, positions);
  }
}

/// Starts to add the steps from `first` up to `end` of a decoded word, times its box of x, to a thread's `values`.
template <DType T, int N>
__device__ __forceinline__ void multiply_steps(float* values, const DenseWord& a, u32 box, int first = 0,
                                               int end = format::kStepsPerWord) {
  begin_wgmmas();
#pragma unroll
  for (int j = first; j < end; ++j) {
    any_wgmma<T, N>(values, a[j], swizzled_operand(box, j * format::kStepSize * int{sizeof(Half)}));
  }
  commit_wgmmas();
}

template <DType T, int N, int Operands>
__device__ __forceinline__ void multiply_steps(float* values, const SparseWord<Operands>& a, u32 box) {
  begin_wgmmas();
#pragma unroll
  for (int i = 0; i < Operands; ++i) {
    any_wgmma<T, N, Operand::kFirstSparse>(values, a.slots[i][0], swizzled_operand(box, 0), a.metadata[i]);
    any_wgmma<T, N, Operand::kSecondSparse>(values, a.slots[i][1], swizzled_operand(box, kSwizzleBytes / 2),
                                            a.metadata[i]);
  }
  commit_wgmmas();
}

/// The step between the widths among which one kernel chooses as it goes. Finer ones would cost more in branches.
inline constexpr int kWidthStep = 32;

/// Takes the narrowest width from `Least` to `Most` that holds the tokens.
template <DType T, int Least, int Most, typename Word>
__device__ __forceinline__ void multiply_fitted(float* values, const Word& a, u32 box, int tokens) {
  constexpr int kMiddle = (Least + Most) / 2 / kWidthStep * kWidthStep;
  if constexpr (Least == Most) {
    multiply_steps<T, Most>(values, a, box);
  } else if (tokens > kMiddle) {
    multiply_fitted<T, kMiddle + kWidthStep, Most>(values, a, box, tokens);
  } else {
    multiply_fitted<T, Least, kMiddle>(values, a, box, tokens);
  }
}

}  // namespace halfweight::gpu::wide
