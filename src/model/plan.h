// The step plan: one forward pass as a list of fused operations. Models emit it; back ends execute it.
//
// Each token of a step has a row in three buffers:
//   the stream   fp32, `hidden_size` wide: the residual stream;
//   the branch   what an operation leaves for the next, as `Attend` and `Gate` do for `Project`;
//   the logits   fp32, for the rows that the step asks about.
// Operations run in order. The input of each `Linear` is a calibration tap.
//
// A model is `Embed`, then `Attend`, `Project`, `Gate`, `Project` for each block, then `Head`. An embedding of another
// width than the stream passes through the branch: a `Project` follows `Embed`, and a `Gate` precedes `Head`.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "checkpoint/tensor_source.h"

namespace halfweight {

/// Consecutive rows of a checkpoint matrix, and of its bias if `bias` is not empty.
struct LinearPart {
  std::string weight;
  std::string bias;
  int rows = 0;
  /// Where they start in the tensors. `Linear`'s readers apply it.
  int first_row = 0;
};

/// Checkpoint matrices that share an input, stacked in order into one.
struct Linear {
  std::vector<LinearPart> parts;
  int columns = 0;

  [[nodiscard]] int rows() const;
  /// Fills `out` with whole rows of the stack, on all threads.
  void read_rows(const TensorSource& source, std::int64_t first_row, DType dtype, std::span<Half> out) const;
  /// One value a row, or none if no part has a bias.
  [[nodiscard]] std::vector<float> read_bias(const TensorSource& source) const;
};

/// RMSNorm or LayerNorm. An empty `weight` means that there is none: values pass as they are.
struct Norm {
  std::string weight;
  float epsilon = 0;
  /// If not empty, it is a LayerNorm: the mean is subtracted first, and this is added last.
  std::string bias;
  /// Post-norm: the result, in fp32, also becomes the stream. Never set for a `Head`.
  bool replaces_stream = false;
};

/// stream = table[token] + positions[position].
struct Embed {
  Linear table;
  /// Without parts, it counts as zeros. A checkpoint's offset is the part's `first_row`, so row 0 is position 0.
  Linear positions;
  /// Instead, branch = table[token] and stream = positions[position].
  bool to_branch = false;
};

/// q, k, v = qkv(norm(stream)); the head norms, then RoPE, on q and k; k and v join the cache;
/// branch = causal attention, with scores scaled by head_dim^-0.5.
struct Attend {
  Norm norm;
  Linear qkv;
  /// These two are only ever RMSNorms.
  Norm query_norm;
  Norm key_norm;
  /// Which of the plan's `cache_layers` it uses.
  int cache_layer = 0;
  /// A token sees this many tokens, itself included. 0 is all.
  int window = 0;
};

enum class Activation : std::uint8_t {
  /// silu(gate) * up, of a matrix with those two parts.
  kSwiGlu,
  /// max(up, 0), of a matrix with one part. NaN stays NaN.
  kRelu,
  /// The one part's output as it is.
  kNone,
};

/// branch = activation(gate_up(norm(stream))).
struct Gate {
  Norm norm;
  Linear gate_up;
  Activation activation = Activation::kSwiGlu;
};

/// stream += linear(branch).
struct Project {
  Linear linear;
};

/// logits = linear(norm(stream)). With tied weights it names the embedding's tensor.
struct Head {
  Norm norm;
  Linear linear;
  /// Instead, logits = linear(branch), and there is no norm.
  bool from_branch = false;
};

using Operation = std::variant<Embed, Attend, Gate, Project, Head>;

/// The matrix that an operation reads; of an `Embed`, the tokens' table.
const Linear& matrix_of(const Operation& operation);

/// Turns pair i of a head's channels by the fp32 angle position * frequencies[i], and scales both. With n frequencies,
/// channels from 2 n on stay as they are; n is 0 for a model without RoPE.
struct Rope {
  std::vector<float> frequencies;
  float scale = 1;
  /// Pair i is channels 2 i and 2 i + 1, in place of i and i + n.
  bool adjacent = false;
};

/// A whole model runs from `Embed` to `Head`. The plan of one block, for calibration, has neither.
struct Plan {
  /// Never `kAuto`.
  DType dtype = DType::kBFloat16;
  int hidden_size = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int cache_layers = 0;
  int vocab_size = 0;
  Rope rope;
  std::vector<Operation> operations;
};

}  // namespace halfweight
