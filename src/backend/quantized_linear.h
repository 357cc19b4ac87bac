// Packed layers that keep the levels, scales and zero points of a checkpoint's quantized matrices.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "backend/linear_layer.h"
#include "model/plan.h"

namespace halfweight {

/// The counterpart of `DenseLinear` for a matrix that `plan_quantized_linear` has described.
struct QuantizedLinear {
  Device device = Device::kCpu;
  DType dtype = DType::kBFloat16;
  PlannedMatrix matrix;
  std::span<const float> bias;
  int gpu = 0;
};

/// Describes the tensor `name` as a layer's matrix. Returns nothing unless it is quantized in a way that layers can
/// run.
std::optional<PlannedMatrix> plan_quantized_linear(const TensorSource& tensors, const std::string& name);

/// Reads and packs the matrix. The layer does not refer to `tensors` afterwards.
PackedLinear load_packed_linear(const QuantizedLinear& layer, const TensorSource& tensors, void* stream);

namespace cpu {
std::shared_ptr<const LinearLayer> load_layer(const QuantizedLinear& layer, const TensorSource& tensors);
}  // namespace cpu

namespace gpu {
std::shared_ptr<const LinearLayer> load_layer(const QuantizedLinear& layer, const TensorSource& tensors, void* stream);
}  // namespace gpu

}  // namespace halfweight
