#include "backend/gpu/exec/fp8_runner.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "backend/gpu/exec/grow.h"
#include "backend/gpu/kernels/elementwise/elementwise.h"
#include "backend/gpu/kernels/elementwise/rms_norm.h"
#include "backend/gpu/kernels/gemm/expand.h"
#include "format/fp8_activations.h"

namespace halfweight::gpu {
namespace {

/// A build without Hopper's kernels must not refer to them. It never has an `Fp8Matrix`.
constexpr bool kHasKernels = is_built(KernelSet::kHopper);

std::vector<float> find_rounding_scales(const PackedMatrix& matrix, Stream stream) {
  const DeviceBuffer<std::uint32_t> largest(round_up(matrix.rows, format::kTileRows));
  launch_largest_weights(matrix, largest.data(), stream);
  std::vector<float> scales(largest.size());
  std::ranges::transform(download(largest.data(), largest.size(), stream), scales.begin(),
                         [](std::uint32_t magnitude) { return format::Fp8Scale(magnitude).value(); });
  return scales;
}

/// See `fp8::Weights::level_factors`. That of a row of zeros could overflow, which would turn its zeros into NaN.
std::vector<float> find_level_factors(const PackedMatrix& matrix, const std::vector<float>& rounding_scales,
                                      Stream stream) {
  constexpr float kLargest = std::numeric_limits<float>::max();
  std::vector<float> factors = download(matrix.scales.data(), rounding_scales.size(), stream);
  std::ranges::transform(factors, rounding_scales, factors.begin(),
                         [](float own, float rounding) { return std::clamp(own / rounding, -kLargest, +kLargest); });
  return factors;
}

}  // namespace

std::optional<Fp8Matrix> Fp8Matrix::of(const PackedMatrix& matrix, Stream stream) {
  if (!has_fp8_gemm(stream.device())) return std::nullopt;
  const bool keeps_levels = matrix.codec.values == format::ValueCode::kFp8 && matrix.group_layout.records <= 1;
  const bool decodes = matrix.codec == format::Codec{.values = format::ValueCode::kInt4};
  Fp8Matrix result{.least_tokens = format::kFp8TokensForAnyWeights,
                   .weights = {.rows = matrix.rows, .columns = matrix.columns, .dtype = matrix.dtype}};
  fp8::Weights& weights = result.weights;
  if (keeps_levels || decodes) {
    weights.tiles = matrix.tiles.data();
    weights.type = level_type_of(matrix.codec.values);
    weights.layout = matrix.group_layout;
    result.least_tokens = format::least_fp8_tokens(format::Quantization{.type = weights.type});
  }
  if (keeps_levels) {
    weights.row_scales = matrix.scales.data();
    // The matrix's scales are made for a decoder that takes a level's bits as those of a 16-bit float.
    weights.unit = std::ldexp(weights.has_group_scales() ? 1 : format::top_scale(weights.type, matrix.dtype),
                              format::level_unit(weights.type, matrix.dtype, 0));
    return result;
  }
  const std::vector<float> scales = find_rounding_scales(matrix, stream);
  result.rounding_scales = upload(scales, stream);
  if (decodes) result.level_factors = upload(find_level_factors(matrix, scales, stream), stream);
  weights.row_scales = result.rounding_scales.data();
  weights.level_factors = result.level_factors.data();
  return result;
}

void Fp8Runner::reserve(const PackedMatrix& matrix, const Fp8Matrix& fp8, int max_tokens, bool has_epilogue) {
  if (max_tokens < fp8.least_tokens) return;
  const auto area = [](std::size_t rows, int columns) { return rows * columns; };
  if (matrix.column_order.size() > 0) grow(reordered_, area(max_tokens, pitch_of(matrix.columns)));
  grow(levels_, fp8::Input::level_count(max_tokens, matrix.columns));
  grow(scales_, fp8::Input::scale_count(max_tokens));
  if (fp8.weights.tiles == nullptr) {
    expander_.reserve(area(round_up(matrix.rows, format::kTileRows), round_up(matrix.columns, format::kTileColumns)),
                      /*ahead=*/true);
  }
  if (!reserved_.emplace(matrix.shape(), fp8.weights.layout.fields, max_tokens, has_epilogue).second) return;
  std::size_t sums = 0;
  for (int tokens = round_up(max_tokens, fp8::kTokenMultiple); tokens > 0; tokens -= fp8::kTokenMultiple) {
    const StreamK schedule = fp8::schedule(device_, fp8.weights, tokens, has_epilogue);
    const std::size_t if_whole = has_epilogue ? 0 : area(tokens, pitch_of(matrix.rows));
    sums = std::max(sums, fp8::has_whole_bands(schedule) ? if_whole : schedule.floats());
  }
  grow(sums_, sums);
}

Fp8Gemm Fp8Runner::plan(const PackedMatrix& matrix, const Fp8Matrix& fp8, const Half* x, int tokens,
                        const Epilogue& epilogue) const {
  return {.matrix = &matrix,
          .x = x,
          .problem = {.weights = fp8.weights,
                      .x = input(),
                      .tokens = tokens,
                      .schedule = fp8::schedule(device_, fp8.weights, tokens, epilogue.out != nullptr),
                      .epilogue = epilogue,
                      .sums = sums_.data()},
          .slab = fp8.slab(matrix)};
}

void Fp8Runner::normalize(const NormArguments& norm, int tokens, Stream stream) const {
  if constexpr (kHasKernels)
    (is_plain_rms_norm(norm) ? launch_rms_norm : fp8::launch_norm)(norm, tokens, input(), stream);
}

void Fp8Runner::launch(Fp8Gemm gemm, Stream stream) const {
  const PackedMatrix& matrix = *gemm.matrix;
  fp8::Problem& problem = gemm.problem;
  if (const std::int32_t* order = matrix.column_order.data()) {
    launch_reorder({.x = gemm.x, .order = order, .columns = matrix.columns, .out = reordered_.data()}, problem.tokens,
                   stream);
    gemm.x = reordered_.data();
  }
  if constexpr (kHasKernels) {
    if (gemm.x != nullptr) fp8::launch_quantize(gemm.x, problem.tokens, matrix.columns, matrix.dtype, input(), stream);
  }
  if (gemm.slab.matrix != nullptr) problem.weights.tiles = expander_.expand<std::uint8_t>(gemm.slab, gemm.next, stream);
  problem.yields_idle_sms = gemm.next.matrix != nullptr;
  const Epilogue epilogue = problem.epilogue;
  if (!fp8::has_whole_bands(problem.schedule)) problem.epilogue.out = nullptr;
  if constexpr (kHasKernels) fp8::launch_gemm(problem, stream);
  if (problem.epilogue.out == epilogue.out) return;
  launch_activation(sums_of(problem), epilogue.activation, problem.tokens, matrix.dtype, epilogue.out, stream);
}

}  // namespace halfweight::gpu
