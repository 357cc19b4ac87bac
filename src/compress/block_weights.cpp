#include "compress/block_weights.h"

#include <algorithm>

#include "base/parallel.h"

namespace halfweight {

BlockWeights::BlockWeights(const Plan& block, const Checkpoint& checkpoint) : checkpoint_(&checkpoint) {
  for (MatrixId id = 0; id < block.matrices.size(); ++id) {
    for (const MatrixPart& part : block.matrices[id].parts) {
      if (part.first_row > 0) continue;  // A fused tensor is changed as the one matrix that it is stored as.
      matrices_.push_back({.info = checkpoint.info(part.weight), .id = id});
    }
  }
  parallel_for(std::ssize(matrices_),
               [&](std::int64_t i) { matrices_[i].bytes = checkpoint.read_stored(matrices_[i].info.name); });
}

void BlockWeights::read_rows(const std::string& name, std::int64_t first_row, DType dtype, std::span<Half> out) const {
  const StoredMatrix& matrix =
      *std::ranges::find_if(matrices_, [&](const StoredMatrix& each) { return each.info.name == name; });
  convert(matrix.info, std::span(matrix.bytes).subspan(first_row * matrix.row_bytes()), dtype, out);
}

std::vector<float> BlockWeights::read_vector(const std::string& name) const { return checkpoint_->read_vector(name); }

}  // namespace halfweight
