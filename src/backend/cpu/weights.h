#pragma once

#include <limits>
#include <memory>
#include <optional>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/matrix.h"
#include "backend/cpu/norm.h"

namespace halfweight::cpu {

struct LoadedMatrix {
  /// There is one, except for experts whose rows do not fill whole tiles, which have one each. A tied embedding and
  /// head point to the same one, unless the head is quantized.
  std::vector<std::shared_ptr<const Matrix>> packed;
  /// One for each expert. Any other matrix has one.
  std::vector<MatrixView> views;
  std::vector<float> bias;
  /// Steps of this many tokens and more multiply as format/fp8_activations.h says.
  int least_fp8_tokens = std::numeric_limits<int>::max();
  /// The weights of those steps, unless they are the ones in `packed`.
  std::optional<Matrix> fp8_copy;
};

/// What a layer's attention needs beside matrices and norms. Either may be empty.
struct LoadedLayer {
  std::vector<float> sinks;
  /// `format::key_offset` for each channel of each KV head.
  std::vector<float> key_offsets;
};

/// An entry for each of the plan's matrices, norms and blocks.
struct Weights {
  std::vector<LoadedMatrix> matrices;
  std::vector<Normalizer> norms;
  std::vector<LoadedLayer> layers;
  /// The sizes of the weights. `page_bytes` is left for the caller to set.
  Footprint footprint;
};

/// Loads the weights for steps of up to `max_tokens` tokens. Refuses weights that will not fit in the free memory
/// before it packs any.
Weights load_weights(const Plan& plan, const TensorSource& tensors, int max_tokens, const Progress& progress);

}  // namespace halfweight::cpu
