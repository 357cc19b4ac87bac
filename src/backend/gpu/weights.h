#pragma once

#include <vector>

#include "backend/gpu/linear/packed_matrix.h"
#include "base/storage.h"
#include "model/plan.h"

namespace halfweight::gpu {

/// One operation's weights on the GPU. What the operation does not have is empty.
struct Weights {
  /// `Embed` alone: [token or position][pitch].
  DeviceBuffer<Half> table;
  DeviceBuffer<Half> positions;
  PackedMatrix matrix;
  DeviceBuffer<float> bias;
  DeviceBuffer<float> norm;
  DeviceBuffer<float> norm_bias;
  DeviceBuffer<float> query_norm;
  DeviceBuffer<float> key_norm;

  [[nodiscard]] std::int64_t bytes() const {
    return matrix.bytes() +
           static_cast<std::int64_t>(table.bytes() + positions.bytes() + norm_bias.bytes() + bias.bytes() +
                                     norm.bytes() + query_norm.bytes() + key_norm.bytes());
  }
};

/// An entry for each of the plan's operations. Only one matrix at a time lies on the GPU unpacked.
std::vector<Weights> load_weights(const Plan& plan, const TensorSource& tensors, Storage storage,
                                  const Progress& progress, cudaStream_t stream);

}  // namespace halfweight::gpu
