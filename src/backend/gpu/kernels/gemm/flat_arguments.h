// Between the flat kernel and the host code that launches it.
#pragma once

#include "backend/gpu/kernels/gemm/flat_gemm.h"

namespace halfweight::gpu::flat {

/// A box of x has a whole group of swizzled rows.
constexpr int box_rows(int tokens) { return round_up(tokens, 8); }

/// A product, but for x.
struct Work {
  TileView matrix;
  StreamK schedule;
  /// If it has no output, the result is left in `partials`.
  Epilogue epilogue;
  float* partials;
  float* mailboxes;
  /// Of the matrix's rows.
  int pitch;
  int tokens;
  /// The ring.
  int stages;
  int pool_bytes;
  /// In a chain, the lowest bit of each sum that goes to `partials` or `mailboxes`.
  std::uint32_t tag;
};

/// Leaves the ring to the kernel's launch.
Work work_for(const PackedMatrix& matrix, const FlatProblem& problem);

}  // namespace halfweight::gpu::flat
