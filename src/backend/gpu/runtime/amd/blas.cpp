#include "backend/gpu/runtime/blas.h"

#include "backend/gpu/runtime/amd/rocblas.h"

namespace halfweight::gpu {

struct Blas::State {
  /// Given a workspace, rocBLAS allocates nothing while a graph is captured.
  DeviceBuffer<std::byte> workspace{std::size_t{32} << 20U};
  roc::Handle handle = roc::make_handle();
};

const char* Blas::name() { return "rocBLAS"; }
bool Blas::available() { return roc::blas().available(); }
void Blas::preload(Context& /*context*/) {}
int Blas::candidates() { return 1; }

Blas::Blas(Context& /*context*/) : state_(std::make_unique<State>()) {
  using roc::rocblas_set_workspace;
  HALFWEIGHT_CALL(roc::blas(), rocblas_set_workspace, state_->handle.get(), state_->workspace.data(),
                  state_->workspace.bytes());
}

Blas::~Blas() = default;

void Blas::multiply(const DenseProblem& problem, cudaStream_t stream, int /*candidate*/) const {
  const int pitch = pitch_of(problem.columns);
  const roc::Type type = roc::type_of(problem.dtype);
  roc::multiply(state_->handle,
                {.m = problem.rows,
                 .n = problem.tokens,
                 .k = problem.columns,
                 .type = type,
                 .a = {.values = problem.weights, .pitch = pitch, .operation = roc::Operation::kTranspose},
                 .b = {.values = problem.x, .pitch = pitch},
                 .out = problem.out,
                 .out_pitch = problem.out_pitch,
                 .out_type = problem.float_out ? roc::Type::kFloat32 : type},
                stream);
}

}  // namespace halfweight::gpu
