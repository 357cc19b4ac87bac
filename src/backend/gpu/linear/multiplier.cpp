#include "backend/gpu/linear/multiplier.h"

#include <algorithm>

#include "backend/gpu/linear/expand.h"
#include "backend/gpu/linear/flat_gemm.h"

namespace halfweight::gpu {
namespace {

// Past this, decoding the matrix again for each chunk of tokens costs more than expanding it once.
constexpr int kMaxFlatTokens = 768;
constexpr std::int64_t kMaxSlabValues = std::int64_t{1} << 27U;

int slab_rows(const PackedMatrix& matrix) {
  const auto slabs = ceil_div(std::int64_t{matrix.rows} * pitch_of(matrix.columns), kMaxSlabValues);
  return round_up(ceil_div(matrix.rows, static_cast<int>(slabs)), format::kTileRows);
}

}  // namespace

Multiplier::Multiplier(std::span<const Use> uses) {
  std::size_t products = 0;
  std::size_t slab = 0;
  for (const auto& [matrix, max_tokens] : uses) {
    for (int tokens = 1; tokens <= std::min(max_tokens, kMaxFlatTokens); ++tokens) {
      products = std::max(products, split_flat(*matrix, tokens).floats());
    }
    if (max_tokens <= kMaxFlatTokens) continue;
    products = std::max(products, static_cast<std::size_t>(max_tokens) * pitch_of(matrix->rows));
    slab = std::max(slab, static_cast<std::size_t>(slab_rows(*matrix)) * pitch_of(matrix->columns));
  }
  products_ = DeviceBuffer<float>(products);
  slab_ = DeviceBuffer<Half>(slab);
  if (slab > 0) cublas_ = std::make_unique<Cublas>();
}

Product Multiplier::multiply(const PackedMatrix& matrix, const Half* x, int tokens, cudaStream_t stream) const {
  Product product{.data = products_.data(), .pitch = pitch_of(matrix.rows)};
  if (tokens <= kMaxFlatTokens) {
    product.split = split_flat(matrix, tokens);
    launch_flat(matrix, x, tokens, product.split, products_.data(), stream);
    return product;
  }
  for (int first = 0; first < product.pitch; first += slab_rows(matrix)) {
    const int rows = std::min(slab_rows(matrix), product.pitch - first);
    launch_expand(matrix, first, rows, slab_.data(), stream);
    cublas_->multiply({.weights = slab_.data(),
                       .x = x,
                       .out = products_.data() + first,
                       .rows = rows,
                       .columns = matrix.columns,
                       .tokens = tokens,
                       .out_pitch = product.pitch,
                       .dtype = matrix.dtype},
                      stream);
  }
  return product;
}

}  // namespace halfweight::gpu
