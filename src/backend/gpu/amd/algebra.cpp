#include "backend/gpu/pruning/algebra.h"

#include "backend/gpu/amd/rocblas.h"
#include "backend/gpu/linear/product.h"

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

void Algebra::add_products(const TapInput& input, int columns, float* sums) const {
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

// The band's arrays are row-major, so this is the transposed product.
void Algebra::spread_errors(const pruning::Band& band) const {
  const auto columns = static_cast<int>(band.columns);
  if (band.end() == columns) return;
  roc::multiply(handles_->own,
                {.m = columns - band.end(),
                 .n = static_cast<int>(band.rows),
                 .k = band.width,
                 .a = {.values = band.factor + band.at(band.first, band.width), .pitch = columns},
                 .b = {.values = band.errors, .pitch = pruning::kBandColumns},
                 .out = band.updates + band.end(),
                 .out_pitch = columns,
                 .alpha = -1,
                 .beta = 1},
                stream_);
}

}  // namespace halfweight::gpu
