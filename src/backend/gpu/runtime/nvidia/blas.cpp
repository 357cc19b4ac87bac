#include "backend/gpu/runtime/blas.h"

#include <cublasLt.h>

#include <array>

#include "backend/gpu/runtime/library.h"
#include "base/text.h"

namespace halfweight::gpu {
namespace {

constexpr std::size_t kWorkspaceBytes = std::size_t{32} << 20U;  // NVIDIA's advice for Hopper.
constexpr int kCandidates = 8;

const Library& library() {
  static const Library loaded(Blas::name(), "cublasLt", CUBLAS_VER_MAJOR, CUBLAS_STATUS_ALLOC_FAILED);
  return loaded;
}

#define HALFWEIGHT_CUBLAS(function, ...) HALFWEIGHT_CALL(library(), function, __VA_ARGS__)

// Descriptors that live on the stack need no destructor.
cublasLtMatrixLayoutOpaque_t layout(cudaDataType type, int rows, int columns, int pitch) {
  cublasLtMatrixLayoutOpaque_t result{};
  HALFWEIGHT_CUBLAS(cublasLtMatrixLayoutInit_internal, &result, sizeof result, type, rows, columns, pitch);
  return result;
}

/// A GPU's one handle. Destroying it would synchronize the device, and so break a graph that another thread captures.
struct SharedHandle {
  explicit SharedHandle(Context& /*context*/) { HALFWEIGHT_CUBLAS(cublasLtCreate, &handle); }
  cublasLtHandle_t handle = nullptr;
};

}  // namespace

struct Blas::State {
  cublasLtHandle_t handle = nullptr;
  DeviceBuffer<std::byte> workspace{kWorkspaceBytes};
};

const char* Blas::name() { return "cuBLASLt"; }
bool Blas::available() { return library().available(); }
void Blas::preload(Context& context) { context.shared<SharedHandle>(); }
int Blas::candidates() { return kCandidates; }

Blas::Blas(Context& context) : state_(std::make_unique<State>()) {
  state_->handle = context.shared<SharedHandle>().handle;
}

Blas::~Blas() = default;

void Blas::multiply(const DenseProblem& problem, cudaStream_t stream, int candidate) const {
  const cudaDataType type = problem.dtype == DType::kBFloat16 ? CUDA_R_16BF : CUDA_R_16F;
  auto weights = layout(type, problem.columns, problem.rows, pitch_of(problem.columns));
  auto x = layout(type, problem.columns, problem.tokens, pitch_of(problem.columns));
  auto out = layout(problem.float_out ? CUDA_R_32F : type, problem.rows, problem.tokens, problem.out_pitch);

  cublasLtMatmulDescOpaque_t operation{};
  const cublasOperation_t transpose = CUBLAS_OP_T;
  HALFWEIGHT_CUBLAS(cublasLtMatmulDescInit_internal, &operation, sizeof operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  HALFWEIGHT_CUBLAS(cublasLtMatmulDescSetAttribute, &operation, CUBLASLT_MATMUL_DESC_TRANSA, &transpose,
                    sizeof transpose);
  cublasLtMatmulPreferenceOpaque_t preference{};
  HALFWEIGHT_CUBLAS(cublasLtMatmulPreferenceInit_internal, &preference, sizeof preference);
  HALFWEIGHT_CUBLAS(cublasLtMatmulPreferenceSetAttribute, &preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                    &kWorkspaceBytes, sizeof kWorkspaceBytes);

  std::array<cublasLtMatmulHeuristicResult_t, kCandidates> found{};
  int count = 0;
  HALFWEIGHT_CUBLAS(cublasLtMatmulAlgoGetHeuristic, state_->handle, &operation, &weights, &x, &out, &out, &preference,
                    candidate + 1, found.data(), &count);
  if (count == 0) throw Error(text("cuBLASLt has no kernel for a ", problem.rows, " x ", problem.columns, " matrix"));
  const float one = 1;
  const float zero = 0;
  HALFWEIGHT_CUBLAS(cublasLtMatmul, state_->handle, &operation, &one, problem.weights, &weights, problem.x, &x, &zero,
                    problem.out, &out, problem.out, &out, &found[count - 1].algo, state_->workspace.data(),
                    kWorkspaceBytes, stream);
}

}  // namespace halfweight::gpu
