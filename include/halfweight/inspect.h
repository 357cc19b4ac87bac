#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "halfweight/error.h"
#include "halfweight/options.h"

namespace halfweight {

/// How many non-zeros of three-layer and 2:4 matrices each of the format's layers holds. All are 0 for other codecs.
struct LayerCounts {
  std::int64_t in_place = 0;
  /// The non-zeros that were moved into the empty slots of other groups of four.
  std::int64_t slot_filled = 0;
  std::int64_t residual = 0;
  /// The entries in the list of moves that carry no weight, and only bridge a long gap.
  std::int64_t dummies = 0;

  /// `count` as a share of the non-zeros.
  [[nodiscard]] double share(std::int64_t count) const;
};

/// Counts for one or more matrices, as the GPU packs them.
struct WeightSummary {
  std::int64_t weights = 0;
  std::int64_t nonzeros = 0;
  /// The outliers: weights that the 12-bit code cannot hold or that find no slot, and that are stored in a list.
  std::int64_t residuals = 0;
  std::int64_t bytes = 0;
  LayerCounts three_layer{};

  [[nodiscard]] double sparsity() const;
  [[nodiscard]] double bits_per_weight() const;
  /// The outliers as a share of all weights, zeros included.
  [[nodiscard]] double residual_share() const;
};

/// One matrix as the engine loads it: q, k and v are one matrix, and so are gate and up.
struct MatrixReport {
  /// Such as "layers.3.qkv", "layers.3.attention_out", "layers.3.gate_up", "layers.3.down", "embedding" or "head".
  /// OPT has "layers.3.up" and "positions", and may have "project_in" and "project_out".
  std::string name;
  int rows = 0;
  int columns = 0;
  /// "bitmap12", "bitmap16", "bitmap8", "dense12", "dense16", "dense8", "int4", "fp8", "grouped-int8", "three-layer",
  /// "two-four", or "table16" for the tables that are looked up.
  std::string format;
  WeightSummary summary;
};

struct ModelReport {
  /// The config's `model_type`.
  std::string family;
  DType dtype = DType::kBFloat16;
  int layers = 0;
  int max_model_len = 0;
  /// In the order in which they run.
  std::vector<MatrixReport> matrices;
  /// The matrices of the blocks, which are the ones that pruning touches.
  WeightSummary blocks;
  /// All matrices. Its `bytes` is the memory that the weights need on the GPU.
  WeightSummary total;
  /// The size of the matrices as plain 16-bit tensors. A tied head is counted once.
  std::int64_t dense_bytes = 0;
  /// The memory that the weights need on the CPU.
  std::int64_t cpu_bytes = 0;
  /// Of a token that every layer holds.
  std::int64_t kv_bytes_per_token = 0;
  /// The KV cache that the options ask for, or else the least that holds one request with the longest context. Layers
  /// with a sliding window hold only the end of a request.
  std::int64_t kv_cache_bytes = 0;
  /// One line for each thing that the user should be told.
  std::vector<std::string> notices;
};

/// Reads every matrix of a model, one at a time, and reports how it would be packed. It needs no GPU, but refuses
/// options with which the model could not run on any device.
ModelReport inspect(const ModelSource& source, const EngineOptions& options = {}, const Progress& progress = {});

}  // namespace halfweight
