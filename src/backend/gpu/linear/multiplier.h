#pragma once

#include <span>

#include "backend/gpu/linear/cublas.h"
#include "backend/gpu/linear/packed_matrix.h"
#include "backend/gpu/linear/product.h"

namespace halfweight::gpu {

/// Multiplies by packed matrices: with the flat kernel for few tokens, and for many by expanding a slab of rows at a
/// time for cuBLASLt. It owns the scratch memory of both.
class Multiplier {
 public:
  struct Use {
    const PackedMatrix* matrix = nullptr;
    int max_tokens = 0;
  };

  explicit Multiplier(std::span<const Use> uses);

  /// Queues x W^T, for x as [token][pitch]. The product lasts until the next call.
  Product multiply(const PackedMatrix& matrix, const Half* x, int tokens, cudaStream_t stream) const;

 private:
  DeviceBuffer<float> products_;
  DeviceBuffer<Half> slab_;
  std::unique_ptr<Cublas> cublas_;
};

}  // namespace halfweight::gpu
