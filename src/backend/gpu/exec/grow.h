#pragma once

#include "backend/gpu/runtime/cuda.h"

namespace halfweight::gpu {

/// Makes a buffer hold at least `size` values. If it has to grow, its contents are lost: the old memory is freed first,
/// so that the two never take room together.
template <typename T, typename Memory>
void grow(Buffer<T, Memory>& buffer, std::size_t size) {
  if (buffer.size() >= size) return;
  buffer = {};
  buffer = Buffer<T, Memory>(size);
}

}  // namespace halfweight::gpu
