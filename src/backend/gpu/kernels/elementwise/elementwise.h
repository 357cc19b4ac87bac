#pragma once

#include "backend/gpu/kernels/common/step_tables.h"
#include "backend/gpu/kernels/gemm/partial_sums.h"
#include "backend/gpu/runtime/context.h"

namespace halfweight::gpu {

/// A GEMM's epilogue as a kernel of its own; see `Epilogue`.
void launch_activation(const PartialSums& partials, Activation activation, int tokens, DType dtype, Half* out,
                       Stream stream);

/// Adds up a GEMM's partial sums into `out`, as [token][pitch]. Unless `cap` is 0, a sum s becomes cap * tanh(s / cap).
void launch_sum(const PartialSums& partials, int tokens, float* out, Stream stream, float cap = 0);

/// Row i of out becomes a row of the table: that of sample i if there are samples, else that of row i's token.
struct GatherArguments {
  const Half* table = nullptr;
  int columns = 0;
  const SampleRequest* samples = nullptr;
  const TokenRow* rows = nullptr;
  const Token* last_drawn = nullptr;
  Half* out = nullptr;
};

void launch_gather(const GatherArguments& args, int count, Stream stream);

/// Column i of `out` becomes column `order[i]` of x. Both are [token][pitch].
struct ReorderArguments {
  const Half* x = nullptr;
  const std::int32_t* order = nullptr;
  int columns = 0;
  Half* out = nullptr;
};

void launch_reorder(const ReorderArguments& args, int tokens, Stream stream);

/// Notes the GPU's clock, in nanoseconds, when the kernels before it have ended.
void launch_stamp(std::uint64_t* to, Stream stream);

}  // namespace halfweight::gpu
