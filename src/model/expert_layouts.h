// Moves experts between the layouts in which checkpoints hold them, without changing a bit.
//
// A *slice* is one expert's share of a tensor of fused experts, and holds one or two of its matrices. Any other tensor
// is a single slice.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/checkpoint_writer.h"
#include "model/model.h"

namespace halfweight {

/// Reads the slice that holds `part`, whose rows have `columns` elements.
std::vector<std::byte> read_slice(const Checkpoint& checkpoint, const MatrixPart& part, int columns);
/// These copy between a slice and one of its parts, which is row-major as [outputs, inputs].
std::vector<std::byte> take_from_slice(std::span<const std::byte> slice, const MatrixPart& part, int columns,
                                       ElementType type);
void put_into_slice(std::span<const std::byte> matrix, const MatrixPart& part, int columns, std::span<std::byte> slice);

/// A matrix's places in a checkpoint and in its copy. A bias counts as a matrix of one column.
struct MovedPart {
  MatrixPart from;
  MatrixPart to;
  int columns = 0;
  /// The whole tensor that `to` is part of.
  TensorInfo target;
};

/// What moves when a model's experts get another layout. It is empty for a model without experts.
struct ExpertMoves {
  /// In both lists, the parts of a tensor of the copy come in the order of its experts.
  std::vector<MovedPart> weights;
  std::vector<MovedPart> routers_and_biases;
  /// What the copy calls a router, within its block.
  std::string router;
  /// transformers reads separate experts only of a family that is published that way.
  bool loads_in_transformers = true;
};

/// To a tensor for each matrix of each expert, under the names that vLLM reads.
ExpertMoves moves_to_separate_experts(const CheckpointModel& source);
/// To the layout in which the model's family is published.
ExpertMoves moves_to_published_experts(const CheckpointModel& source);

/// Makes `packing` replace the tensors that these parts come from with those that they go to.
void list_moves(std::span<const MovedPart> moves, Packing& packing);
/// Writes those tensors. `advance` is called after each.
void write_moves(std::span<const MovedPart> moves, const Checkpoint& source, CheckpointWriter& writer,
                 const std::function<void(const TensorInfo&)>& advance = {});

}  // namespace halfweight
