#include "backend/gpu/runtime/amd/rocblas.h"

namespace halfweight::gpu::roc {
namespace {

constexpr int kMemoryError = 5;

/// The rocBLAS that goes with the process's HIP runtime: 3 in ROCm 5.7, 4 in ROCm 6 and 5 in ROCm 7. Earlier ones are
/// not looked for, since not all of them can be captured in a graph.
int blas_version() {
  constexpr int kMajorUnit = 10'000'000;
  int version = 0;
  check(cudaRuntimeGetVersion(&version), "starting up");
  return (version / kMajorUnit) - 2;
}

}  // namespace

const Library& blas() {
  static const Library library("rocBLAS", "rocblas", blas_version(), kMemoryError);
  return library;
}

const Library& solver() {
  static const Library library("rocSOLVER", "rocsolver", 0, kMemoryError);
  return library;
}

void destroy(Opaque* handle) { HALFWEIGHT_FIND(blas(), rocblas_destroy_handle)(handle); }

Handle make_handle() {
  Opaque* created = nullptr;
  HALFWEIGHT_CALL(blas(), rocblas_create_handle, &created);
  Handle handle(created);
  HALFWEIGHT_CALL(blas(), rocblas_set_atomics_mode, created, Atomics::kNotAllowed);
  return handle;
}

void multiply(const Handle& handle, const Gemm& gemm, cudaStream_t stream) {
  HALFWEIGHT_CALL(blas(), rocblas_set_stream, handle.get(), stream);
  HALFWEIGHT_CALL(blas(), rocblas_gemm_ex, handle.get(), gemm.a.operation, gemm.b.operation, gemm.m, gemm.n, gemm.k,
                  &gemm.alpha, gemm.a.values, gemm.type, gemm.a.pitch, gemm.b.values, gemm.type, gemm.b.pitch,
                  &gemm.beta, gemm.out, gemm.out_type, gemm.out_pitch, gemm.out, gemm.out_type, gemm.out_pitch,
                  Type::kFloat32, Algorithm::kStandard, 0, 0U);
}

}  // namespace halfweight::gpu::roc
