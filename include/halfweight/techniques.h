#pragma once

namespace halfweight {

/// The GPU's techniques: FlashDecoding++'s three, and the persistent kernel. `bench_decode` can switch one off, to
/// measure what it gains.
struct Techniques {
  /// Off: the splits of decode attention each keep their own maximum, and are rescaled when they merge.
  bool unified_softmax = true;
  /// Off: a GEMM's tokens are padded to 64, as in a square GEMM, and there is no GEMV.
  bool flat_gemm = true;
  /// Off: every GEMM takes the flat kernel, whatever its count of tokens.
  bool dispatch = true;
  /// Off: a step of a few tokens launches each of its kernels by itself. The persistent kernel also needs the first
  /// two.
  bool persistent = true;

  bool operator==(const Techniques&) const = default;
};

}  // namespace halfweight
