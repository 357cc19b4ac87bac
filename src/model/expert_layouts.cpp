#include "model/expert_layouts.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/text.h"
#include "checkpoint/strided_copy.h"
#include "halfweight/error.h"
#include "model/decoder.h"

namespace halfweight {
namespace {

template <typename Byte>
Strided<Byte> place_in_slice(std::span<Byte> slice, const MatrixPart& part, std::int64_t columns, int element_bytes) {
  const std::int64_t slice_rows = std::ssize(slice) / element_bytes / columns;
  const std::int64_t first_row = part.first_row % slice_rows;
  if (part.layout == TensorLayout::kExpertsTransposed) {
    return {&slice[first_row * element_bytes], part.row_stride, slice_rows};
  }
  return {&slice[first_row * columns * element_bytes], part.row_stride * columns};
}

std::int64_t slice_count(const TensorInfo& tensor, const MatrixPart& part) {
  return part.layout == TensorLayout::kMatrix ? 1 : tensor.shape[0];
}

MatrixPart bias_of(MatrixPart part) {
  part.weight = std::exchange(part.bias, {});
  if (part.layout == TensorLayout::kExpertsTransposed) part.layout = TensorLayout::kExperts;
  return part;
}

// `names` is one of the layouts of the source's family.
ExpertMoves moves_to(const CheckpointModel& source, const ExpertNames& names) {
  Decoder decoder = *source.decoder;
  decoder.mixture.names = {names};
  const Plan& plan = source.model.plan;
  const Plan copy = make_plan(decoder, plan.dtype);
  std::map<std::string, std::vector<std::int64_t>> shapes;
  for (PlannedTensor& tensor : tensors_of(copy)) shapes[tensor.name] = std::move(tensor.shape);
  const auto move = [&](const MatrixPart& from, const MatrixPart& to, int columns) {
    return MovedPart{from, to, columns, {to.weight, source.checkpoint->info(from.weight).type, shapes.at(to.weight)}};
  };

  ExpertMoves moves{.router = names.router};
  for (MatrixId id = 0; id < plan.matrices.size(); ++id) {
    const PlannedMatrix& matrix = plan.matrices[id];
    if (!matrix.holds_experts() && matrix.role != MatrixRole::kRouter) continue;
    for (std::size_t i = 0; const MatrixPart& from : matrix.parts) {
      const MatrixPart& to = copy.matrices[id].parts[i++];
      (matrix.holds_experts() ? moves.weights : moves.routers_and_biases).push_back(move(from, to, matrix.columns));
      if (!from.bias.empty()) moves.routers_and_biases.push_back(move(bias_of(from), bias_of(to), 1));
    }
  }
  return moves;
}

using Moves = std::vector<const MovedPart*>;

// The moves into each tensor of the copy.
std::map<std::string, Moves> by_target(std::span<const MovedPart> moves) {
  std::map<std::string, Moves> targets;
  for (const MovedPart& move : moves) targets[move.to.weight].push_back(&move);
  return targets;
}

void write_target(const Moves& moves, const Checkpoint& source, CheckpointWriter& writer) {
  const TensorInfo& target = moves.front()->target;
  const std::int64_t slices = slice_count(target, moves.front()->to);
  const std::int64_t parts_per_slice = std::ssize(moves) / slices;
  std::vector<std::byte> slice(target.bytes() / slices);
  for (std::int64_t done = 0; const MovedPart* move : moves) {
    if (source.info(move->from.weight).type != target.type) {
      throw Error(text("tensor ", shown(move->from.weight), " has another type than the other experts of its layer, ",
                       "so they cannot be joined; convert the model to one type"));
    }
    const std::vector<std::byte> stored = read_slice(source, move->from, move->columns);
    put_into_slice(take_from_slice(stored, move->from, move->columns, target.type), move->to, move->columns, slice);
    if (++done % parts_per_slice == 0) writer.write(target.name, slice);
  }
}

}  // namespace

std::vector<std::byte> read_slice(const Checkpoint& checkpoint, const MatrixPart& part, int columns) {
  const TensorInfo& tensor = checkpoint.info(part.weight);
  const std::int64_t elements = tensor.elements() / slice_count(tensor, part);
  std::vector<std::byte> slice(elements * tensor.type.bytes);
  checkpoint.read_stored(tensor.name, part.first_row / (elements / columns) * elements, slice);
  return slice;
}

std::vector<std::byte> take_from_slice(std::span<const std::byte> slice, const MatrixPart& part, int columns,
                                       ElementType type) {
  std::vector<std::byte> matrix(std::int64_t{part.rows} * columns * type.bytes);
  copy_strided(place_in_slice(slice, part, columns, type.bytes), {matrix.data(), columns}, part.rows, columns,
               type.bytes);
  return matrix;
}

void put_into_slice(std::span<const std::byte> matrix, const MatrixPart& part, int columns,
                    std::span<std::byte> slice) {
  const auto element_bytes = static_cast<int>(std::ssize(matrix) / part.rows / columns);
  copy_strided({matrix.data(), columns}, place_in_slice(slice, part, columns, element_bytes), part.rows, columns,
               element_bytes);
}

ExpertMoves moves_to_separate_experts(const CheckpointModel& source) {
  const std::vector<ExpertNames>& names = source.decoder->mixture.names;
  if (names.empty()) return {};
  const auto separate = std::ranges::find(names, TensorLayout::kMatrix, &ExpertNames::layout);
  ExpertMoves moves = moves_to(source, names.at(separate - names.begin()));
  moves.loads_in_transformers = separate == names.begin();
  return moves;
}

ExpertMoves moves_to_published_experts(const CheckpointModel& source) {
  const std::vector<ExpertNames>& names = source.decoder->mixture.names;
  return names.empty() ? ExpertMoves{} : moves_to(source, names.front());
}

void list_moves(std::span<const MovedPart> moves, Packing& packing) {
  for (const MovedPart& move : moves) packing.parts.try_emplace(move.from.weight);
  for (const auto& [name, own] : by_target(moves)) {
    packing.parts[own.front()->from.weight].push_back(own.front()->target);
  }
}

void write_moves(std::span<const MovedPart> moves, const Checkpoint& source, CheckpointWriter& writer,
                 const std::function<void(const TensorInfo&)>& advance) {
  for (const auto& [name, own] : by_target(moves)) {
    write_target(own, source, writer);
    if (advance) advance(own.front()->target);
  }
}

}  // namespace halfweight
