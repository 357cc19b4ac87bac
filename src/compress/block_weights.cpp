#include "compress/block_weights.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/parallel.h"
#include "base/text.h"

namespace halfweight {
namespace {

// A transposition handles this many rows together, so that it uses whole cache lines on both sides.
constexpr std::int64_t kRowsAtOnce = 32;

bool is_fused(const StoredMatrix& matrix) { return matrix.place.layout != TensorLayout::kMatrix; }

// A tensor of fused experts has a slice for each expert, which holds one or two of its matrices. Calls
// `copy(own, stored, size)` for each run of the matrix's bytes, with its offsets in the matrix and in the slice.
void for_each_run(const StoredMatrix& matrix, const TensorInfo& tensor, const auto& copy) {
  const MatrixPart& place = matrix.place;
  const std::int64_t slice_rows = tensor.shape[1] * tensor.shape[2] / matrix.columns();
  const auto stored_row = [&](std::int64_t row) { return (place.first_row % slice_rows) + (row * place.row_stride); };
  if (place.layout == TensorLayout::kExperts) {
    const std::int64_t size = matrix.row_bytes();
    for (std::int64_t row = 0; row < matrix.rows(); ++row) copy(row * size, stored_row(row) * size, size);
    return;
  }
  const auto transpose = [&, rows = matrix.rows(), columns = matrix.columns()](auto size) {
    for (std::int64_t first = 0; first < rows; first += kRowsAtOnce) {
      for (std::int64_t column = 0; column < columns; ++column) {
        for (std::int64_t row = first; row < std::min(rows, first + kRowsAtOnce); ++row) {
          copy(((row * columns) + column) * size, ((column * slice_rows) + stored_row(row)) * size, size);
        }
      }
    }
  };
  // With a constant size, each copy is one load and one store.
  if (tensor.type.bytes == 2) return transpose(std::integral_constant<int, 2>{});
  transpose(std::integral_constant<int, 4>{});
}

void read_matrix(const Checkpoint& checkpoint, StoredMatrix& matrix) {
  const TensorInfo& tensor = checkpoint.info(matrix.info.name);
  if (!is_fused(matrix)) {
    matrix.bytes = checkpoint.read_stored(tensor.name);
    return;
  }
  std::vector<std::byte> slice(tensor.bytes() / tensor.shape[0]);
  checkpoint.read_stored(tensor.name, matrix.expert * tensor.shape[1] * tensor.shape[2], slice);
  matrix.bytes.resize(matrix.info.bytes());
  for_each_run(matrix, tensor, [to = matrix.bytes.data(), from = slice.data()](auto own, auto stored, auto size) {
    std::memcpy(to + own, from + stored, size);
  });
}

// `matrices` are all those of one tensor, expert by expert.
void write_tensor(const TensorInfo& tensor, std::span<const StoredMatrix> matrices, CheckpointWriter& writer) {
  if (!is_fused(matrices.front())) return writer.write(tensor.name, matrices.front().bytes);
  const std::int64_t parts = std::ssize(matrices) / tensor.shape[0];
  std::vector<std::byte> slice(tensor.bytes() / tensor.shape[0]);
  for (; !matrices.empty(); matrices = matrices.subspan(parts)) {
    for (const StoredMatrix& matrix : matrices.first(parts)) {
      for_each_run(matrix, tensor, [to = slice.data(), from = matrix.bytes.data()](auto own, auto stored, auto size) {
        std::memcpy(to + stored, from + own, size);
      });
    }
    writer.write(tensor.name, slice);
  }
}

}  // namespace

BlockWeights::BlockWeights(Plan block, const Checkpoint& checkpoint)
    : checkpoint_(&checkpoint), plan_(std::move(block)) {
  for (MatrixId id = 0; id < plan_.matrices.size(); ++id) {
    if (plan_.matrices[id].is_compressible()) list_parts(id);
  }
  parallel_for(std::ssize(matrices_), [&](std::int64_t i) { read_matrix(checkpoint, matrices_[i]); });
}

void BlockWeights::list_parts(MatrixId id) {
  PlannedMatrix& planned = plan_.matrices[id];
  const std::vector<float> bias = planned.read_bias(*checkpoint_);
  for (int row = 0; MatrixPart& part : planned.parts) {
    const int first_row = std::exchange(row, row + part.rows);
    // A tensor that holds q, k and v, or gate and up, is changed as the one matrix that it is stored as.
    if (indexes_.contains(part.weight)) continue;
    const int expert = first_row / planned.expert_rows();
    StoredMatrix matrix{.info = checkpoint_->info(part.weight), .id = id, .expert = expert, .place = part};
    if (is_fused(matrix)) {
      matrix.info.shape = {part.rows, planned.columns};
      part = {.weight = text(part.weight, "[", first_row, "]"), .rows = part.rows};
      if (!bias.empty()) {
        part.bias = part.weight + "_bias";
        biases_[part.bias].assign(bias.begin() + first_row, bias.begin() + row);
      }
    }
    indexes_[part.weight] = matrices_.size();
    matrices_.push_back(std::move(matrix));
  }
}

std::span<StoredMatrix> BlockWeights::matrices(MatrixId id, int expert) {
  return std::ranges::equal_range(matrices_, std::pair(id, expert), {},
                                  [](const StoredMatrix& matrix) { return std::pair(matrix.id, matrix.expert); });
}

void BlockWeights::write(CheckpointWriter& writer) const {
  std::vector<std::span<const StoredMatrix>> tensors;
  for (auto first = matrices_.begin(); first != matrices_.end(); first += std::ssize(tensors.back())) {
    const auto is_another = [&](const StoredMatrix& matrix) { return matrix.info.name != first->info.name; };
    tensors.emplace_back(first, std::find_if(first, matrices_.end(), is_another));
  }
  parallel_for(std::ssize(tensors), [&](std::int64_t i) {
    write_tensor(checkpoint_->info(tensors[i].front().info.name), tensors[i], writer);
  });
}

const TensorInfo& BlockWeights::info(const std::string& name) const {
  const auto index = indexes_.find(name);
  return index == indexes_.end() ? checkpoint_->info(name) : matrices_[index->second].info;
}

void BlockWeights::read_rows(const std::string& name, std::int64_t first_row, DType dtype, std::span<Half> out) const {
  const auto index = indexes_.find(name);
  if (index == indexes_.end()) return checkpoint_->read_rows(name, first_row, dtype, out);
  const StoredMatrix& matrix = matrices_[index->second];
  convert(matrix.info, std::span(matrix.bytes).subspan(first_row * matrix.row_bytes()), dtype, out);
}

std::vector<float> BlockWeights::read_vector(const std::string& name) const {
  const auto bias = biases_.find(name);
  return bias == biases_.end() ? checkpoint_->read_vector(name) : bias->second;
}

}  // namespace halfweight
