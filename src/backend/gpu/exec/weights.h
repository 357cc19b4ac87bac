#pragma once

#include <vector>

#include "backend/gpu/exec/fp8_runner.h"
#include "backend/gpu/kernels/gemm/packed_matrix.h"
#include "model/plan.h"

namespace halfweight::gpu {

struct LoadedMatrix {
  /// A table's plain rows, [row][pitch]. Any other matrix is packed.
  DeviceBuffer<Half> table;
  PackedMatrix packed;
  DeviceBuffer<float> bias;
  /// Set if steps of many tokens multiply the matrix in FP8.
  std::optional<Fp8Matrix> fp8;

  [[nodiscard]] std::int64_t bytes() const {
    return packed.bytes() + static_cast<std::int64_t>(table.bytes() + bias.bytes());
  }
};

struct LoadedNorm {
  DeviceBuffer<float> weight;
  DeviceBuffer<float> bias;
};

/// An entry for each of the plan's matrices, norms and RoPEs. A buffer for what the plan lacks is empty.
struct Weights {
  std::vector<LoadedMatrix> matrices;
  std::vector<LoadedNorm> norms;
  std::vector<DeviceBuffer<float>> rope_frequencies;
  /// One for each block.
  std::vector<DeviceBuffer<float>> sinks;
};

/// Only one matrix at a time lies on the GPU unpacked.
Weights load_weights(const Plan& plan, const TensorSource& tensors, const Progress& progress, Stream stream);

}  // namespace halfweight::gpu
