// The step plan: one forward pass as a list of fused operations. Models emit it; back ends execute it.
//
// Each token of a step has a row in three buffers:
//   the stream   fp32, `hidden_size` wide: the residual stream;
//   the branch   what `Attend` or `Gate` leaves for the `Project` that follows it;
//   the logits   fp32, for the rows that the step asks about.
// Operations run in order. The input of each `Linear` is a calibration tap.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "checkpoint/tensor_source.h"

namespace halfweight {

/// One checkpoint matrix, and its bias if `bias` is not empty.
struct LinearPart {
  std::string weight;
  std::string bias;
  int rows = 0;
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

/// RMSNorm. An empty `weight` means that there is none.
struct Norm {
  std::string weight;
  float epsilon = 0;
};

/// stream = table[token].
struct Embed {
  Linear table;
};

/// q, k, v = qkv(norm(stream)); the head norms, then RoPE, on q and k; k and v join the cache;
/// branch = causal attention, with scores scaled by head_dim^-0.5.
struct Attend {
  Norm norm;
  Linear qkv;
  Norm query_norm;
  Norm key_norm;
  /// Which of the plan's `cache_layers` it uses.
  int cache_layer = 0;
  /// A token sees this many tokens, itself included. 0 is all.
  int window = 0;
};

/// gate, up = gate_up(norm(stream)); branch = silu(gate) * up.
struct Gate {
  Norm norm;
  Linear gate_up;
};

/// stream += linear(branch).
struct Project {
  Linear linear;
};

/// logits = linear(norm(stream)). With tied weights it names the embedding's tensor.
struct Head {
  Norm norm;
  Linear linear;
};

using Operation = std::variant<Embed, Attend, Gate, Project, Head>;

/// The matrix that an operation reads.
const Linear& matrix_of(const Operation& operation);

/// Turns channels i and i + head_dim / 2 of a head by the fp32 angle position * frequencies[i], and scales both.
struct Rope {
  std::vector<float> frequencies;
  float scale = 1;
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
