#pragma once

#include <memory>

#include "backend/gpu/runtime/context.h"
#include "base/half.h"

namespace halfweight::gpu {

/// out = x W^T on plain matrices. Weights and x are [row][pitch]; out is [token][out_pitch].
struct DenseProblem {
  const Half* weights = nullptr;
  const Half* x = nullptr;
  void* out = nullptr;
  int rows = 0;
  int columns = 0;
  int tokens = 0;
  int out_pitch = 0;
  DType dtype = DType::kBFloat16;
  /// Whether out is fp32. Otherwise it has the type of the inputs.
  bool float_out = true;
};

/// The vendor's library, cuBLASLt or rocBLAS, loaded at first use. One thread at a time may use an object.
class Blas : Immovable {
 public:
  [[nodiscard]] static const char* name();
  [[nodiscard]] static bool available();
  /// Does the slow set-up for a GPU now, which must not happen while a graph is captured. It must be `available`.
  static void preload(Context& context);
  /// The most kernels that it offers for a problem.
  [[nodiscard]] static int candidates();

  explicit Blas(Context& context);
  ~Blas();

  /// Uses the heuristic's candidate of this rank, or its last if it has fewer.
  void multiply(const DenseProblem& problem, cudaStream_t stream, int candidate = 0) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace halfweight::gpu
