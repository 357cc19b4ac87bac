#include "halfweight/packed_linear.h"

#include <algorithm>
#include <utility>

#include "backend/cpu/cpu.h"
#include "backend/devices.h"
#include "backend/gpu/gpu.h"
#include "backend/quantized_linear.h"
#include "base/text.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

/// `layer` is a `DenseLinear` or a `QuantizedLinear`.
void check_layer(const auto& layer, bool has_weights, int rows, int columns) {
  if (layer.device == Device::kAuto || layer.dtype == DType::kAuto || !has_weights) {
    throw InvalidArgument("a layer lacks its weights, their device or their type; give all three");
  }
  if (std::min(rows, columns) < 1 || std::max(rows, columns) > PackedLinear::kMaxFeatures) {
    throw InvalidArgument(
        text("cannot pack a ", rows, " x ", columns, " matrix; keep each side from 1 to ", PackedLinear::kMaxFeatures));
  }
  if (!layer.bias.empty() && std::ssize(layer.bias) != rows) {
    throw InvalidArgument(text("the bias has ", layer.bias.size(), " values; give ", rows, ", one for each row"));
  }
  if (layer.device == Device::kCuda) require_gpu(layer.device, "the weights are on a GPU", layer.gpu);
}

void check_array(const void* array, const char* name) {
  if (array != nullptr && reinterpret_cast<std::uintptr_t>(array) % PackedLinear::kAlignment == 0) return;
  throw InvalidArgument(
      text(name, " is at ", array, "; give an array that is aligned to ", PackedLinear::kAlignment, " bytes"));
}

}  // namespace

int PackedLinear::pitch(int values) { return LinearLayer::pitch(values); }

PackedLinear::PackedLinear(const DenseLinear& dense, Format format, void* stream)
    : PackedLinear(dense, format, Values::kExact, stream) {}

PackedLinear::PackedLinear(const DenseLinear& dense, Format format, Values values, void* stream) {
  const Storage storage(format, values);
  check_layer(dense, dense.weights != nullptr, dense.rows, dense.columns);
  layer_ = dense.device == Device::kCuda ? gpu::make_layer(dense, storage, stream) : cpu::make_layer(dense, storage);
}

PackedLinear::PackedLinear(std::shared_ptr<const LinearLayer> layer) : layer_(std::move(layer)) {}

std::string_view PackedLinear::layout() const { return layer_->layout(); }

std::int64_t PackedLinear::bytes() const { return layer_->bytes(); }

void PackedLinear::multiply(const void* x, std::int64_t tokens, void* out, void* stream) const {
  if (tokens < 0) throw InvalidArgument(text("tokens is ", tokens, "; give 0 or more"));
  if (tokens == 0) return;
  check_array(x, "x");
  check_array(out, "out");
  layer_->multiply(static_cast<const Half*>(x), tokens, static_cast<Half*>(out), stream);
}

void PackedLinear::unpack(void* out, void* stream) const {
  check_array(out, "out");
  layer_->unpack(static_cast<Half*>(out), stream);
}

std::optional<PlannedMatrix> plan_quantized_linear(const TensorSource& tensors, const std::string& name) {
  const TensorInfo& info = tensors.info(name);
  if (info.shape.size() != 2 || std::ranges::max(info.shape) > PackedLinear::kMaxFeatures) return std::nullopt;
  Plan plan;
  plan.matrices.push_back({.name = name,
                           .parts = {{.weight = name, .rows = static_cast<int>(info.shape[0])}},
                           .columns = static_cast<int>(info.shape[1])});
  std::vector<std::string> notices;
  assign_quantization(plan, tensors, notices);
  if (!plan.matrices.front().quantization) return std::nullopt;
  return std::move(plan.matrices.front());
}

PackedLinear load_packed_linear(const QuantizedLinear& layer, const TensorSource& tensors, void* stream) {
  check_layer(layer, layer.matrix.quantization.has_value(), layer.matrix.rows(), layer.matrix.columns);
  return PackedLinear(layer.device == Device::kCuda ? gpu::load_layer(layer, tensors, stream)
                                                    : cpu::load_layer(layer, tensors));
}

}  // namespace halfweight
