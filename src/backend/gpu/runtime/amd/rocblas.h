// What this layer uses of rocBLAS and rocSOLVER. It is declared here, so that a build needs only HIP.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/gpu/runtime/cuda.h"
#include "backend/gpu/runtime/library.h"
#include "halfweight/options.h"

namespace halfweight::gpu::roc {

// NOLINTBEGIN(performance-enum-size): they are C's enums.
enum class Operation : int { kNone = 111, kTranspose = 112 };
enum class Fill : int { kLower = 122 };
enum class Diagonal : int { kNonUnit = 131 };
enum class Side : int { kLeft = 141 };
enum class Type : int { kFloat16 = 150, kFloat32 = 151, kBFloat16 = 168 };
enum class Atomics : int { kNotAllowed = 0 };
enum class Algorithm : int { kStandard = 0 };
// NOLINTEND(performance-enum-size)

struct Opaque;

// These are never linked to: `HALFWEIGHT_CALL` takes their names and types.
int rocblas_create_handle(Opaque** handle);
int rocblas_destroy_handle(Opaque* handle);
int rocblas_set_stream(Opaque* handle, cudaStream_t stream);
int rocblas_set_workspace(Opaque* handle, void* memory, std::size_t bytes);
int rocblas_set_atomics_mode(Opaque* handle, Atomics mode);
int rocblas_gemm_ex(Opaque* handle, Operation on_a, Operation on_b, int m, int n, int k, const void* alpha,
                    const void* a, Type a_type, int a_pitch, const void* b, Type b_type, int b_pitch, const void* beta,
                    const void* c, Type c_type, int c_pitch, void* d, Type d_type, int d_pitch, Type compute_type,
                    Algorithm algorithm, std::int32_t solution, std::uint32_t flags);
int rocblas_strsm(Opaque* handle, Side side, Fill fill, Operation on_a, Diagonal diagonal, int m, int n,
                  const float* alpha, const float* a, int a_pitch, float* b, int b_pitch);
int rocsolver_spotrf(Opaque* handle, Fill fill, int n, float* a, int a_pitch, int* failed_at);

const Library& blas();
const Library& solver();

void destroy(Opaque* handle);
using Handle = Owned<Opaque*, destroy>;
/// Makes a handle whose results repeat from run to run.
Handle make_handle();

constexpr Type type_of(DType dtype) { return dtype == DType::kBFloat16 ? Type::kBFloat16 : Type::kFloat16; }

/// A column-major matrix.
struct Operand {
  const void* values = nullptr;
  int pitch = 0;
  Operation operation = Operation::kNone;
};

/// out = alpha a b + beta out, with sums in fp32. After their operations, a is m x k and b is k x n.
struct Gemm {
  int m = 0;
  int n = 0;
  int k = 0;
  Type type = Type::kFloat32;
  Operand a;
  Operand b;
  void* out = nullptr;
  int out_pitch = 0;
  Type out_type = Type::kFloat32;
  float alpha = 1;
  float beta = 0;
};

void multiply(const Handle& handle, const Gemm& gemm, cudaStream_t stream);

}  // namespace halfweight::gpu::roc
