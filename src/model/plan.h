// The plan: a model's forward pass as data. Families emit it, and back ends execute it.
//
// Its weights are flat lists of matrices and norms, which loading, tuning, inspecting, profiling and pruning walk. Its
// structure is an embedding, blocks and a head, which refer to those lists by index.
//
// In the formulas, `residual` is the residual stream: `hidden_size` values in fp32 for each token of a step.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/storage.h"
#include "checkpoint/tensor_source.h"
#include "model/activation.h"

namespace halfweight {

/// Indices into the lists of a `Plan`.
using MatrixId = std::size_t;
using NormId = std::size_t;
using RopeId = std::size_t;

enum class MatrixRole : std::uint8_t {
  /// These two are tables, whose rows are looked up by token and by position.
  kEmbedding,
  kPositions,
  kProjectIn,
  kQkv,
  kAttentionOut,
  /// The first matrix of an MLP: with a gate part above its up part, or with the up part alone.
  kGateUp,
  kUp,
  kDown,
  /// It has a row for each expert. It is never pruned or rounded, since a small error there changes a token's experts.
  kRouter,
  /// These two hold a `kGateUp` or a `kDown` matrix for each of a layer's experts, one below the other.
  kExpertsGateUp,
  kExpertsDown,
  kProjectOut,
  kHead,
};

/// How a checkpoint's tensor holds a matrix. The rows of a tensor of experts are counted through all of its experts.
enum class TensorLayout : std::uint8_t {
  /// [rows, columns].
  kMatrix,
  /// [experts, rows, columns], with biases of [experts, rows].
  kExperts,
  /// [experts, columns, rows], with the same biases.
  kExpertsTransposed,
};

/// Evenly spaced rows of a checkpoint's matrix, and of its bias if `bias` is not empty.
struct MatrixPart {
  std::string weight;
  std::string bias;
  int rows = 0;
  /// The index of the first of these rows in the checkpoint's tensors.
  int first_row = 0;
  /// It is 2 where gate and up rows alternate.
  int row_stride = 1;
  TensorLayout layout = TensorLayout::kMatrix;
};

/// A matrix as the back ends load it: the checkpoint's matrices that share an input, stacked in order.
struct PlannedMatrix {
  /// The name that reports show, such as "layers.3.qkv".
  std::string name;
  MatrixRole role = MatrixRole::kUp;
  bool in_block = false;
  std::vector<MatrixPart> parts;
  int columns = 0;
  Storage storage;
  /// An earlier matrix with the same weights, as the embedding is for a tied head.
  std::optional<MatrixId> tied_to;
  /// Set if the checkpoint has the matrix quantized in a way that back ends can run. It is never set for a table.
  std::optional<Quantization> quantization;
  /// Steps with many tokens multiply in FP8, as format/fp8_activations.h says.
  bool fp8_activations = false;
  /// The parts are listed expert by expert. Every expert has the same number of parts, with the same numbers of rows.
  int experts = 1;

  [[nodiscard]] bool is_table() const { return role == MatrixRole::kEmbedding || role == MatrixRole::kPositions; }
  [[nodiscard]] bool holds_experts() const {
    return role == MatrixRole::kExpertsGateUp || role == MatrixRole::kExpertsDown;
  }
  /// Whether it is one of the matrices that are pruned and quantized.
  [[nodiscard]] bool is_compressible() const { return in_block && role != MatrixRole::kRouter; }
  /// The rows of all its parts, and so of all its experts.
  [[nodiscard]] int rows() const;
  [[nodiscard]] int expert_rows() const { return rows() / experts; }
  /// Returns one expert of a matrix that `holds_experts`, as an ordinary `kGateUp` or `kDown` matrix.
  [[nodiscard]] PlannedMatrix expert(int index) const;
  [[nodiscard]] std::int64_t weights() const { return std::int64_t{rows()} * columns; }
  /// Fills `out` with whole rows of the stack, on all threads. Quantized parts are dequantized.
  void read_rows(const TensorSource& source, std::int64_t first_row, DType dtype, std::span<Half> out) const;
  /// Gives whole rows of a stack that has a `quantization`, in that quantization, on all threads. The second form
  /// reuses the memory of `out`.
  [[nodiscard]] QuantizedRows read_quantized(const TensorSource& source, std::int64_t first_row,
                                             std::int64_t rows) const;
  void read_quantized(const TensorSource& source, std::int64_t first_row, std::int64_t rows, QuantizedRows& out) const;
  /// Returns one bias for each row, or an empty vector if no part has a bias.
  [[nodiscard]] std::vector<float> read_bias(const TensorSource& source) const;
};

/// RMSNorm or LayerNorm. An empty `weight` means that there is none: values pass as they are.
struct Norm {
  std::string weight;
  /// If not empty, it is a LayerNorm: the mean is subtracted first, and this is added last.
  std::string bias;
  int size = 0;
  float epsilon = 0;
  /// Post-norm: the result, in fp32, also becomes the residual. Never set for the head's norm.
  bool replaces_residual = false;
  /// The norm multiplies by (stored weight + `weight_offset`) * `weight_scale`.
  float weight_offset = 0;
  float weight_scale = 1;

  /// Returns what the norm multiplies by, or an empty vector if there is no norm.
  [[nodiscard]] std::vector<float> read_weight(const TensorSource& source) const;
};

/// Rotates pair i of a head's channels by the fp32 angle position * frequencies[i], and scales both. With n
/// frequencies, channels from 2 n on stay as they are; n is 0 for a layer without RoPE.
struct Rope {
  std::vector<float> frequencies;
  float scale = 1;
  /// Pair i is channels 2 i and 2 i + 1, in place of i and i + n.
  bool adjacent = false;
};

/// How a layer's keys and values are cached. `kHalf` is the plan's 16-bit type, and format/fp8_cache.h defines `kFp8`.
enum class CacheType : std::uint8_t { kHalf, kFp8 };

/// residual = projection(scale * table[token]) + positions[position]. Only a table that is not `hidden_size` wide is
/// projected, and its scale is 1.
struct Embedding {
  MatrixId table = 0;
  std::optional<MatrixId> positions;
  std::optional<MatrixId> projection;
  float scale = 1;
};

/// q, k, v = qkv(norm(residual)); q and k go through their norms and RoPE; k and v join the layer's cache;
/// residual += branch_norm(out(causal attention of q to the cache)).
struct Attention {
  NormId norm = 0;
  MatrixId qkv = 0;
  /// These two are only ever RMSNorms. They apply to each head, unless `norms_span_heads`.
  NormId query_norm = 0;
  NormId key_norm = 0;
  RopeId rope = 0;
  /// Scores are divided by the square root of this, which in most families is the head size.
  float scale_dim = 0;
  /// The sliding window: how many tokens a token attends to, itself included. 0 means no limit.
  int window = 0;
  CacheType cache = CacheType::kHalf;
  MatrixId out = 0;
  /// It is only ever an RMSNorm.
  std::optional<NormId> branch_norm;
  /// The query norm takes all query heads as one vector, with a weight for each channel, and the key norm likewise.
  bool norms_span_heads = false;
  /// Unless it is 0, each score s becomes score_cap * tanh(s / score_cap), after the division and before the mask.
  float score_cap = 0;
  /// If not empty, a tensor with a score for each query head. That score joins the softmax as it is, and has no value.
  std::string sinks;
  /// Unless it is 0, q is multiplied by 1 + query_growth * ln(1 + floor(position / query_growth_period)).
  float query_growth = 0;
  int query_growth_period = 1;
};

/// How the logits of a token's chosen experts become their weights.
enum class ExpertWeighting : std::uint8_t {
  /// A softmax over the chosen experts, so that the weights sum to 1.
  kSoftmaxOfChosen,
  /// The chosen experts' shares of a softmax over all experts.
  kSoftmaxOfAll,
};

/// logits = matrix(x), in fp32. A token goes to the `chosen` experts with the largest logits, and a tie to the first.
struct Router {
  MatrixId matrix = 0;
  int experts = 0;
  int chosen = 0;
  ExpertWeighting weighting = ExpertWeighting::kSoftmaxOfChosen;
};

/// x = norm(residual); residual += branch_norm(down(activation(up(x)))).
///
/// With a router it is a mixture of experts: `up` and `down` hold a matrix for each expert, and the branch is the
/// weighted sum of down(activation(up(x))) over the token's chosen experts, each with its own biases.
struct Mlp {
  NormId norm = 0;
  MatrixId up = 0;
  Activation activation = Activation::kSwiGlu;
  MatrixId down = 0;
  /// It is only ever an RMSNorm.
  std::optional<NormId> branch_norm;
  std::optional<Router> router;
};

struct Block {
  Attention attention;
  Mlp mlp;
};

/// logits = matrix(projection(norm(residual))), in fp32, for the tokens that a step samples.
struct Head {
  NormId norm = 0;
  std::optional<MatrixId> projection;
  MatrixId matrix = 0;
  /// Unless it is 0, each logit x becomes logit_cap * tanh(x / logit_cap). One that is not finite becomes NaN.
  float logit_cap = 0;
};

struct Plan {
  /// Never `kAuto`.
  DType dtype = DType::kBFloat16;
  int hidden_size = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int vocab_size = 0;

  /// In the order in which they run.
  std::vector<PlannedMatrix> matrices;
  std::vector<Norm> norms;
  /// Layers with the same RoPE share an entry, so that a step computes its angles once.
  std::vector<Rope> ropes;

  /// A whole model has all three. Calibration runs plans that have only the embedding, or only one block.
  std::optional<Embedding> embedding;
  std::vector<Block> blocks;
  std::optional<Head> head;

  /// The widest input of any matrix.
  [[nodiscard]] int max_columns() const;
  /// The weights that one token is multiplied by: none of the tables, and of the experts only the chosen share.
  [[nodiscard]] std::int64_t active_weights() const;
  /// The bytes of one cached key or value element, summed over the layers.
  [[nodiscard]] std::int64_t cache_channel_bytes() const;
  /// Whether any matrix has a `quantization`.
  [[nodiscard]] bool is_quantized() const;
  /// Whether the matrix is tied to one that is stored alike, so that a back end may hold the two as one.
  [[nodiscard]] bool can_share(const PlannedMatrix& matrix) const {
    return matrix.tied_to && !matrix.quantization && matrices[*matrix.tied_to].storage == matrix.storage;
  }
};

/// Gives each matrix its storage, from the options that were asked for. `Values` says which matrices are rounded.
void assign_storage(Plan& plan, Storage asked);

/// Gives a `quantization` to each matrix whose parts `source` has quantized. The parts of a stack may differ in their
/// group size, zero points and integer width. A matrix that back ends cannot run as it is stored gets none, so that it
/// loads dequantized, and `notices` says why.
void assign_quantization(Plan& plan, const TensorSource& source, std::vector<std::string>& notices);

/// Calibration runs the embedding and then each block in turn. These give each a plan with only its own weights.
Plan embedding_plan(const Plan& plan);
std::vector<Plan> block_plans(const Plan& plan);

/// `kBlockMatrix` is part of a compressible matrix. `kOuterMatrix` is any other that is multiplied: one before or after
/// the blocks, or a router. Attention sinks count as a `kBias`.
enum class TensorRole : std::uint8_t { kTable, kBlockMatrix, kOuterMatrix, kNorm, kBias };

struct PlannedTensor {
  std::string name;
  std::vector<std::int64_t> shape;
  TensorRole role = TensorRole::kBlockMatrix;
  /// For a norm's weight: what the norm adds to it.
  float offset = 0;
};

/// Every tensor of the checkpoint that a plan reads, once each.
std::vector<PlannedTensor> tensors_of(const Plan& plan);

}  // namespace halfweight
