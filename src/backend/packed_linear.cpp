#include "halfweight/packed_linear.h"

#include <algorithm>

#include "backend/cpu/cpu.h"
#include "backend/devices.h"
#include "backend/gpu/gpu.h"
#include "base/text.h"
#include "halfweight/error.h"

namespace halfweight {
namespace {

void check_layer(const DenseLinear& dense) {
  if (dense.device == Device::kAuto || dense.dtype == DType::kAuto || dense.weights == nullptr) {
    throw InvalidArgument("a layer lacks its weights, their device or their type; give all three");
  }
  if (std::min(dense.rows, dense.columns) < 1 || std::max(dense.rows, dense.columns) > PackedLinear::kMaxFeatures) {
    throw InvalidArgument(text("cannot pack a ", dense.rows, " x ", dense.columns, " matrix; keep each side from 1 to ",
                               PackedLinear::kMaxFeatures));
  }
  if (!dense.bias.empty() && std::ssize(dense.bias) != dense.rows) {
    throw InvalidArgument(text("the bias has ", dense.bias.size(), " values; give ", dense.rows, ", one for each row"));
  }
  if (dense.device == Device::kCuda) require_gpu(dense.device, "the weights are on a GPU", dense.gpu);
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
  check_layer(dense);
  layer_ = dense.device == Device::kCuda ? gpu::make_layer(dense, storage, stream) : cpu::make_layer(dense, storage);
}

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

}  // namespace halfweight
