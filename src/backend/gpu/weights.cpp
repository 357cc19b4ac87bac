#include "backend/gpu/weights.h"

#include <algorithm>
#include <utility>

#include "backend/gpu/linear/product.h"
#include "backend/gpu/runtime/device.h"
#include "backend/gpu/uploader.h"
#include "base/text.h"

namespace halfweight::gpu {
namespace {

std::int64_t values_of(const Operation& operation) {
  const Linear& linear = matrix_of(operation);
  return std::int64_t{padded_rows(linear)} * linear.columns;
}

Weights load_operation(const Operation& operation, DType dtype, Storage storage, Uploader& uploader,
                       DeviceBuffer<Half>& unpacked, cudaStream_t stream) {
  const Linear& linear = matrix_of(operation);
  Weights weights;
  if (const auto* embed = std::get_if<Embed>(&operation)) {
    weights.table = uploader.table(embed->table);
    weights.positions = uploader.table(embed->positions);
    return weights;
  }
  if (std::cmp_less(unpacked.size(), values_of(operation))) {
    unpacked = {};
    unpacked = DeviceBuffer<Half>(values_of(operation));
  }
  const auto* gate = std::get_if<Gate>(&operation);
  const RowOrder order =
      gate != nullptr && gate->activation == Activation::kSwiGlu ? RowOrder::kGated : RowOrder::kStacked;
  uploader.matrix(linear, unpacked.data(), linear.columns, order);
  weights.matrix = pack(unpacked.data(), padded_rows(linear), linear.columns, dtype, storage, stream);
  weights.bias = uploader.bias(linear, order);
  std::visit(
      [&](const auto& fused) {
        if constexpr (requires { fused.norm; }) {
          weights.norm = uploader.vector(fused.norm.weight);
          weights.norm_bias = uploader.vector(fused.norm.bias);
        }
        if constexpr (requires { fused.query_norm; }) {
          weights.query_norm = uploader.vector(fused.query_norm.weight);
          weights.key_norm = uploader.vector(fused.key_norm.weight);
        }
      },
      operation);
  return weights;
}

/// Estimates the whole from the matrices packed so far.
OutOfMemory too_large(const Plan& plan, const std::vector<Weights>& loaded, std::int64_t free_bytes) {
  std::int64_t packed_values = 0;
  std::int64_t packed_bytes = 0;
  std::int64_t block_values = 0;
  std::int64_t other_values = 0;
  std::int64_t largest = 0;
  for (std::size_t i = 0; i < plan.operations.size(); ++i) {
    const Operation& operation = plan.operations[i];
    const bool in_block = !std::holds_alternative<Embed>(operation) && !std::holds_alternative<Head>(operation);
    (in_block ? block_values : other_values) += values_of(operation);
    largest = std::max(largest, values_of(operation));
    if (!in_block || i >= loaded.size()) continue;
    packed_values += values_of(operation);
    packed_bytes += loaded[i].bytes();
  }
  const double rate = packed_values > 0 ? static_cast<double>(packed_bytes) / static_cast<double>(packed_values) : 2;
  const auto needed =
      static_cast<std::int64_t>(rate * static_cast<double>(block_values)) + (2 * (other_values + largest));
  return OutOfMemory{text("the model does not fit in the free GPU memory: loading it takes ",
                          packed_values > 0 ? "about " : "up to ", size_text(needed), ", and ", size_text(free_bytes),
                          " is free; free some, or use --device cpu")};
}

}  // namespace

std::vector<Weights> load_weights(const Plan& plan, const TensorSource& tensors, Storage storage,
                                  const Progress& progress, cudaStream_t stream) {
  std::int64_t total = 0;
  for (const Operation& operation : plan.operations) total += values_of(operation);
  const std::int64_t free_bytes = free_device_bytes();
  std::vector<Weights> loaded;
  DeviceBuffer<Half> unpacked;
  Uploader uploader(tensors, plan.dtype, stream);
  std::int64_t done = 0;
  for (const Operation& operation : plan.operations) {
    try {
      loaded.push_back(load_operation(operation, plan.dtype, storage, uploader, unpacked, stream));
    } catch (const OutOfMemory&) {
      throw too_large(plan, loaded, free_bytes);
    }
    done += values_of(operation);
    if (progress) progress("Loading weights", done, total);
  }
  return loaded;
}

}  // namespace halfweight::gpu
