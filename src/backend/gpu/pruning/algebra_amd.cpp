#include "backend/gpu/pruning/algebra.h"

#include "backend/gpu/runtime/amd/rocblas.h"

namespace halfweight::gpu {

using roc::rocblas_set_stream;
using roc::rocblas_strsm;
using roc::rocsolver_spotrf;

/// A handle's workspace serves one stream at a time.
struct Algebra::Handles {
  roc::Handle own = roc::make_handle();
  roc::Handle taps = roc::make_handle();
};

Algebra::Algebra(cudaStream_t stream) : stream_(stream), handles_(std::make_unique<Handles>()) {
  HALFWEIGHT_CALL(roc::blas(), rocblas_set_stream, handles_->own.get(), stream);
}

Algebra::~Algebra() = default;

void Algebra::add_gram_matrix(const GpuTapInput& input, int columns, float* sums) const {
  const int pitch = pitch_of(columns);
  roc::multiply(handles_->taps,
                {.m = columns,
                 .n = columns,
                 .k = input.tokens,
                 .type = roc::type_of(input.dtype),
                 .a = {.values = input.values, .pitch = pitch},
                 .b = {.values = input.values, .pitch = pitch, .operation = roc::Operation::kTranspose},
                 .out = sums,
                 .out_pitch = columns,
                 .beta = 1},
                static_cast<cudaStream_t>(input.stream));
}

bool Algebra::cholesky(float* matrix, std::int64_t size) const {
  const auto n = static_cast<int>(size);
  const DeviceBuffer<int> failed_at(1);
  HALFWEIGHT_CALL(roc::solver(), rocsolver_spotrf, handles_->own.get(), roc::Fill::kLower, n, matrix, n,
                  failed_at.data());
  return succeeded(matrix, size, failed_at.data());
}

void Algebra::solve_transposed(const float* lower, std::int64_t size, float* matrix) const {
  const auto n = static_cast<int>(size);
  const float one = 1;
  HALFWEIGHT_CALL(roc::blas(), rocblas_strsm, handles_->own.get(), roc::Side::kLeft, roc::Fill::kLower,
                  roc::Operation::kTranspose, roc::Diagonal::kNonUnit, n, n, &one, lower, n, matrix, n);
}

// The operands always keep their full precision here.
void Algebra::multiply(const FloatGemm& gemm) const {
  const auto operand = [](const FloatGemm::Operand& each) {
    return roc::Operand{.values = each.values,
                        .pitch = static_cast<int>(each.pitch),
                        .operation = each.transposed ? roc::Operation::kTranspose : roc::Operation::kNone};
  };
  roc::multiply(handles_->own,
                {.m = static_cast<int>(gemm.m),
                 .n = static_cast<int>(gemm.n),
                 .k = static_cast<int>(gemm.k),
                 .a = operand(gemm.a),
                 .b = operand(gemm.b),
                 .out = gemm.out,
                 .out_pitch = static_cast<int>(gemm.out_pitch),
                 .alpha = gemm.alpha,
                 .beta = 1},
                stream_);
}

}  // namespace halfweight::gpu
