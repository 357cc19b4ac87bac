#include "backend/gpu/pruning/algebra.h"

#include <cublas_v2.h>
#include <cusolverDn.h>

#include <vector>

#include "backend/gpu/runtime/library.h"

namespace halfweight::gpu {
namespace {

constexpr float kOne = 1;

const Library& blas() {
  static const Library library("cuBLAS", "cublas", CUBLAS_VER_MAJOR, CUBLAS_STATUS_ALLOC_FAILED);
  return library;
}

const Library& solver() {
  static const Library library("cuSOLVER", "cusolver", CUSOLVER_VER_MAJOR, CUSOLVER_STATUS_ALLOC_FAILED);
  return library;
}

void destroy_blas(cublasHandle_t handle) { HALFWEIGHT_FIND(blas(), cublasDestroy_v2)(handle); }
void destroy_solver(cusolverDnHandle_t handle) { HALFWEIGHT_FIND(solver(), cusolverDnDestroy)(handle); }
void destroy_params(cusolverDnParams_t params) { HALFWEIGHT_FIND(solver(), cusolverDnDestroyParams)(params); }

}  // namespace

struct Algebra::Handles {
  Owned<cublasHandle_t, destroy_blas> blas;
  Owned<cusolverDnHandle_t, destroy_solver> solver;
  Owned<cusolverDnParams_t, destroy_params> params;
};

Algebra::Algebra(cudaStream_t stream) : stream_(stream), handles_(std::make_unique<Handles>()) {
  cublasHandle_t blas_handle = nullptr;
  HALFWEIGHT_CALL(blas(), cublasCreate_v2, &blas_handle);
  handles_->blas.reset(blas_handle);
  HALFWEIGHT_CALL(blas(), cublasSetStream_v2, blas_handle, stream);

  cusolverDnHandle_t solver_handle = nullptr;
  HALFWEIGHT_CALL(solver(), cusolverDnCreate, &solver_handle);
  handles_->solver.reset(solver_handle);
  HALFWEIGHT_CALL(solver(), cusolverDnSetStream, solver_handle, stream);
  cusolverDnParams_t params = nullptr;
  HALFWEIGHT_CALL(solver(), cusolverDnCreateParams, &params);
  handles_->params.reset(params);
}

Algebra::~Algebra() = default;

// cuBLAS has no symmetric update for 16-bit inputs, and a whole GEMM on tensor cores beats half of one without them.
void Algebra::add_gram_matrix(const GpuTapInput& input, int columns, float* sums) const {
  cublasHandle_t handle = handles_->blas.get();
  const cudaDataType type = input.dtype == DType::kBFloat16 ? CUDA_R_16BF : CUDA_R_16F;
  HALFWEIGHT_CALL(blas(), cublasSetStream_v2, handle, static_cast<cudaStream_t>(input.stream));
  HALFWEIGHT_CALL(blas(), cublasGemmEx_64, handle, CUBLAS_OP_N, CUBLAS_OP_T, columns, columns, input.tokens, &kOne,
                  input.values, type, pitch_of(columns), input.values, type, pitch_of(columns), &kOne, sums, CUDA_R_32F,
                  columns, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  HALFWEIGHT_CALL(blas(), cublasSetStream_v2, handle, stream_);
}

bool Algebra::cholesky(float* matrix, std::int64_t size) const {
  std::size_t device_bytes = 0;
  std::size_t host_bytes = 0;
  HALFWEIGHT_CALL(solver(), cusolverDnXpotrf_bufferSize, handles_->solver.get(), handles_->params.get(),
                  CUBLAS_FILL_MODE_LOWER, size, CUDA_R_32F, matrix, size, CUDA_R_32F, &device_bytes, &host_bytes);
  const DeviceBuffer<std::byte> on_device(device_bytes);
  std::vector<std::byte> on_host(host_bytes);
  const DeviceBuffer<int> failed_at(1);
  HALFWEIGHT_CALL(solver(), cusolverDnXpotrf, handles_->solver.get(), handles_->params.get(), CUBLAS_FILL_MODE_LOWER,
                  size, CUDA_R_32F, matrix, size, CUDA_R_32F, on_device.data(), device_bytes, on_host.data(),
                  host_bytes, failed_at.data());
  return succeeded(matrix, size, failed_at.data());
}

void Algebra::solve_transposed(const float* lower, std::int64_t size, float* matrix) const {
  HALFWEIGHT_CALL(blas(), cublasStrsm_v2_64, handles_->blas.get(), CUBLAS_SIDE_LEFT, CUBLAS_FILL_MODE_LOWER,
                  CUBLAS_OP_T, CUBLAS_DIAG_NON_UNIT, size, size, &kOne, lower, size, matrix, size);
}

void Algebra::multiply(const FloatGemm& gemm) const {
  const auto operation = [](const FloatGemm::Operand& each) { return each.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
  HALFWEIGHT_CALL(blas(), cublasGemmEx_64, handles_->blas.get(), operation(gemm.a), operation(gemm.b), gemm.m, gemm.n,
                  gemm.k, &gemm.alpha, gemm.a.values, CUDA_R_32F, gemm.a.pitch, gemm.b.values, CUDA_R_32F, gemm.b.pitch,
                  &kOne, gemm.out, CUDA_R_32F, gemm.out_pitch,
                  gemm.allow_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

}  // namespace halfweight::gpu
