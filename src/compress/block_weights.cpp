#include "compress/block_weights.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/parallel.h"
#include "base/text.h"
#include "model/expert_layouts.h"

namespace halfweight {
namespace {

bool is_fused(const StoredMatrix& matrix) { return matrix.place.layout != TensorLayout::kMatrix; }

// Divides the matrices into the longest runs with one value of `key`.
template <typename Matrix>
std::vector<std::span<Matrix>> runs_of(std::span<Matrix> matrices, const auto& key) {
  std::vector<std::span<Matrix>> runs;
  for (auto first = matrices.begin(); first != matrices.end(); first += std::ssize(runs.back())) {
    const auto is_another = [&](const StoredMatrix& matrix) { return key(matrix) != key(*first); };
    runs.emplace_back(first, std::find_if(first, matrices.end(), is_another));
  }
  return runs;
}

const std::string& tensor_of(const StoredMatrix& matrix) { return matrix.info.name; }
auto slice_of(const StoredMatrix& matrix) { return std::tie(matrix.info.name, matrix.expert); }

// `matrices` are all those of one slice.
void read_matrices(const Checkpoint& checkpoint, std::span<StoredMatrix> matrices) {
  StoredMatrix& first = matrices.front();
  const auto columns = static_cast<int>(first.columns());
  std::vector<std::byte> slice = read_slice(checkpoint, first.place, columns);
  if (!is_fused(first)) {
    first.bytes = std::move(slice);
    return;
  }
  for (StoredMatrix& matrix : matrices) matrix.bytes = take_from_slice(slice, matrix.place, columns, matrix.info.type);
}

// `matrices` are all those of one tensor, expert by expert.
void write_tensor(const Checkpoint& checkpoint, std::span<const StoredMatrix> matrices, CheckpointWriter& writer) {
  const TensorInfo& tensor = checkpoint.info(matrices.front().info.name);
  if (!is_fused(matrices.front())) return writer.write(tensor.name, matrices.front().bytes);
  std::vector<std::byte> slice(tensor.bytes() / tensor.shape[0]);
  for (const std::span<const StoredMatrix> own : runs_of(matrices, slice_of)) {
    for (const StoredMatrix& matrix : own) {
      MatrixPart place = matrix.place;
      if (checkpoint.is_transposed_when_plain(tensor.name)) place.layout = TensorLayout::kExpertsTransposed;
      put_into_slice(matrix.bytes, place, static_cast<int>(matrix.columns()), slice);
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
  const auto slices = runs_of(matrices(), slice_of);
  parallel_for(std::ssize(slices), [&](std::int64_t i) { read_matrices(checkpoint, slices[i]); });
}

void BlockWeights::list_parts(MatrixId id) {
  PlannedMatrix& planned = plan_.matrices[id];
  planned.quantization.reset();  // Its weights are held dequantized.
  const std::vector<float> bias = planned.read_bias(*checkpoint_);
  for (int row = 0; MatrixPart& part : planned.parts) {
    const int first_row = std::exchange(row, row + part.rows);
    // A tensor that holds q, k and v, or gate and up, is changed as the one matrix that it is stored as.
    if (indexes_.contains(part.weight)) continue;
    const int expert = first_row / planned.expert_rows();
    StoredMatrix matrix{.info = checkpoint_->info(part.weight), .id = id, .expert = expert, .place = part};
    matrix.info.quantization.reset();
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
  const auto tensors = runs_of(std::span(matrices_), tensor_of);
  parallel_for(std::ssize(tensors), [&](std::int64_t i) { write_tensor(*checkpoint_, tensors[i], writer); });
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
