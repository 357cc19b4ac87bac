#include "backend/gpu/tuning/tuning.h"

#include <algorithm>
#include <limits>

namespace halfweight::gpu {
namespace {

constexpr int kAlways = std::numeric_limits<int>::max();

/// From profiles of the presets' shapes. Tensor cores are as fast as CUDA cores even for one token. Expansion pays when
/// decoding again for each chunk of tokens costs more, and never for a 2:4 matrix, whose zeros it would multiply.
Crossovers built_in(const DeviceInfo& device, const MatrixShape& matrix, bool has_epilogue) {
  if (device.kernel_set != KernelSet::kHopper)
    return {.flat_tokens = device.kernel_set == KernelSet::kAmpere ? 128 : 16};
  if (matrix.codec.mask == format::Mask::kTwoFour) return {.flat_tokens = kAlways};
  if (matrix.codec.mask == format::Mask::kThreeLayer) return {.flat_tokens = 1024};
  if (!is_bitmap(matrix.codec)) return {.flat_tokens = kAlways};
  // An expanded bfloat16 matrix has a fused epilogue too. In float16, each output then takes a trip through memory,
  // which matters more the fewer columns there are.
  constexpr int kBitmapTokens = 3072;
  if (!has_epilogue || matrix.dtype == DType::kBFloat16) return {.flat_tokens = kBitmapTokens};
  return {.flat_tokens = std::max(kBitmapTokens, 6144 * 4096 / matrix.columns)};
}

}  // namespace

Crossovers Tuning::crossovers(const DeviceInfo& device, const MatrixShape& matrix, bool has_epilogue) const {
  if (!techniques.dispatch || is_always_flat(matrix.codec)) return {.flat_tokens = kAlways};
  const auto found = matrices.find(matrix);
  Crossovers result = found == matrices.end() ? built_in(device, matrix, has_epilogue) : found->second;
  if (!techniques.flat_gemm) result.gemv_tokens = 0;
  return result;
}

int Tuning::attention_splits(const DeviceInfo& device, const HeadShape& shape) const {
  const auto found = attention.find(shape);
  if (found != attention.end()) return found->second;
  // Without asynchronous copies, only other blocks hide a block's loads.
  const int blocks = device.multiprocessors * (device.kernel_set == KernelSet::kPortable ? 4 : 1);
  return std::max(1, blocks / shape.teams());
}

}  // namespace halfweight::gpu
