// Between the flat kernel and the host code that launches it.
#pragma once

#include "backend/gpu/linear/flat_gemm.h"
#include "backend/gpu/runtime/tensor_map.h"

namespace halfweight::gpu::flat {

/// A box of x has a whole group of swizzled rows.
constexpr int box_rows(int tokens) { return round_up(tokens, 8); }

/// A product, but for x.
struct Work {
  TileView matrix;
  StreamK split;
  /// If it has no output, the result is left in `partials`.
  Finish finish;
  float* partials;
  float* mailboxes;
  /// Of the matrix's rows.
  int pitch;
  int tokens;
  int stages;
  int slot_bytes;
  /// In a chain; see `Product`.
  std::uint32_t tag;
};

struct Arguments : Work {
  CUtensorMap x;
};

/// Leaves `stages` to the kernel's launch.
Work work_for(const PackedMatrix& matrix, const FlatProblem& problem);

template <format::Codec C, DType T>
void launch_kernel(const Arguments& args, cudaStream_t stream);

}  // namespace halfweight::gpu::flat
