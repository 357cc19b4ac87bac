// Times one matrix as a layer of a chain: each call waits for the whole result of the last, and includes the reduction
// and the 16-bit output.
#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "backend/gpu/gpu.h"
#include "backend/gpu/linear/multiplier.h"
#include "backend/gpu/ops/ops.h"
#include "backend/gpu/runtime/device.h"
#include "backend/gpu/timing/stopwatch.h"
#include "backend/gpu/uploader.h"

namespace halfweight::gpu {
namespace {

// Calls rotate through copies of the weights that add up to several times the L2 cache.
constexpr std::int64_t kRotatedBytes = std::int64_t{256} << 20U;
constexpr int kMaxCopies = 512;
constexpr int kMinCalls = 20;

int copies_of(std::int64_t bytes) {
  return static_cast<int>(std::clamp<std::int64_t>(ceil_div(kRotatedBytes, bytes), 2, kMaxCopies));
}

DeviceBuffer<Half> random_input(int tokens, int columns, DType dtype, cudaStream_t stream) {
  std::minstd_rand random(tokens);
  std::normal_distribution<float> normal;
  std::vector<Half> values(static_cast<std::size_t>(tokens) * pitch_of(columns));
  for (Half& value : values) value = to_half(normal(random), dtype);
  return upload(values, stream);
}

double relative_error(const std::vector<Half>& values, const std::vector<Half>& reference, DType dtype) {
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double expected = to_float(reference[i], dtype);
    error += std::pow(to_float(values[i], dtype) - expected, 2);
    size += expected * expected;
  }
  return error == 0 ? 0 : std::sqrt(error / size);
}

}  // namespace

LinearReport time_linear(const Linear& linear, const TensorSource& tensors, DType dtype, Format format,
                         std::span<const int> batches) {
  const DeviceScope device;
  const Stream owned_stream = make_stream();
  cudaStream_t stream = owned_stream.get();
  const int rows = padded_rows(linear);
  const std::size_t dense_values = static_cast<std::size_t>(rows) * pitch_of(linear.columns);
  const int dense_copies = copies_of(static_cast<std::int64_t>(dense_values * sizeof(Half)));
  const DeviceBuffer<Half> dense(dense_values * dense_copies);

  Uploader uploader(tensors, dtype, stream);
  uploader.matrix(linear, dense.data(), linear.columns);
  std::vector<PackedMatrix> packed;
  while (packed.empty() || std::ssize(packed) < copies_of(packed.front().bytes())) {
    packed.push_back(pack(dense.data(), rows, linear.columns, dtype, format, stream));
  }
  uploader.matrix(linear, dense.data(), pitch_of(linear.columns));
  for (int i = 1; i < dense_copies; ++i) copy(dense.data() + (i * dense_values), dense.data(), dense_values, stream);

  const PackedMatrix& matrix = packed.front();
  const double weights = static_cast<double>(linear.rows()) * linear.columns;
  LinearReport timing{.device_name = device_info().name,
                      .baseline = "cuBLASLt",
                      .format = std::string(name_of(matrix.codec)),
                      .bits_per_weight = 8 * static_cast<double>(matrix.bytes()) / weights,
                      .residual_share = static_cast<double>(matrix.residuals) / weights,
                      .bytes_per_second = measure_bandwidth()};
  const Cublas cublas;
  for (const int batch : batches) {
    const Multiplier multiplier(std::array{Multiplier::Use{.matrix = &matrix, .max_tokens = batch}});
    const DeviceBuffer<Half> x = random_input(batch, linear.columns, dtype, stream);
    const DeviceBuffer<Half> out(static_cast<std::size_t>(batch) * rows);
    LinearReport::Batch result{
        .batch = batch,
        .baseline_microseconds = std::numeric_limits<double>::infinity(),
        .floor_microseconds = 1e6 * static_cast<double>(matrix.bytes()) / timing.bytes_per_second};
    result.microseconds = time_calls(round_up(kMinCalls, static_cast<int>(packed.size())), stream, [&](int i) {
      launch_activation(multiplier.multiply(packed[i % packed.size()], x.data(), batch, stream), Activation::kNone,
                        batch, dtype, out.data(), stream);
    });
    const std::vector<Half> ours = download(out.data(), out.size(), stream);

    DenseProblem problem{.x = x.data(),
                         .out = out.data(),
                         .rows = rows,
                         .columns = linear.columns,
                         .tokens = batch,
                         .out_pitch = rows,
                         .dtype = dtype,
                         .float_out = false};
    for (int candidate = 0; candidate < Cublas::kCandidates; ++candidate) {
      const double microseconds = time_calls(round_up(kMinCalls, dense_copies), stream, [&](int i) {
        problem.weights = dense.data() + (i % dense_copies * dense_values);
        cublas.multiply(problem, stream, candidate);
      });
      result.baseline_microseconds = std::min(result.baseline_microseconds, microseconds);
    }
    result.error = relative_error(ours, download(out.data(), out.size(), stream), dtype);
    timing.batches.push_back(result);
  }
  return timing;
}

}  // namespace halfweight::gpu
