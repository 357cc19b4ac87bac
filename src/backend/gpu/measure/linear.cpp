// Times one matrix beside the vendor's library on its dense weights.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "backend/gpu/measure/linear_rig.h"
#include "backend/gpu/measure/workload.h"
#include "backend/gpu/tuning/table.h"
#include "backend/timing.h"

namespace halfweight::gpu {
namespace {

std::string path_name(Path path) {
  constexpr std::array kNames{"gemv", "flat", "expand"};
  return kNames[static_cast<std::size_t>(path)];
}

std::vector<LinearReport::PathTime> time_paths(const DeviceInfo& device, const LinearRig& rig, int tokens) {
  std::vector<LinearReport::PathTime> times;
  for (const Path path : {Path::kGemv, Path::kFlat, Path::kExpand}) {
    if (path == Path::kGemv && (tokens > kMaxGemvTokens || !has_gemv(device, rig.matrix().codec))) continue;
    if (path != Path::kFlat && is_always_flat(rig.shape().codec)) continue;
    times.push_back(
        {.path = path_name(path), .microseconds = rig.time(rig.runner(only(path, rig.shape()), tokens), tokens)});
  }
  return times;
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

LinearReport time_linear(const PlannedMatrix& planned, const TensorSource& tensors, DType dtype,
                         std::span<const int> batches, bool each_path) {
  Context& context = Context::of(kDefaultGpu);
  const DeviceScope scope(context);
  const OwnedStream owned_stream{context};
  const Stream stream = owned_stream.get();
  const LinearRig rig(planned, tensors, dtype, std::ranges::max(batches), /*has_epilogue=*/true, stream);

  const int rows = padded_rows(planned);
  const std::size_t dense_values = static_cast<std::size_t>(rows) * pitch_of(planned.columns);
  const int dense_copies = copies_of(static_cast<std::int64_t>(dense_values * sizeof(Half)));
  const DeviceBuffer<Half> dense(dense_values * dense_copies);
  Uploader(tensors, dtype, stream).matrix(planned, dense.data(), pitch_of(planned.columns));
  for (int i = 1; i < dense_copies; ++i) copy(dense.data() + (i * dense_values), dense.data(), dense_values, stream);

  const PackedMatrix& matrix = rig.matrix();
  const double weights = static_cast<double>(planned.rows()) * planned.columns;
  LinearReport timing{.device_name = context.device().name,
                      .baseline = Blas::name(),
                      .format = std::string(name_of(matrix.codec)),
                      .bits_per_weight = 8 * static_cast<double>(matrix.bytes()) / weights,
                      .residual_share = static_cast<double>(matrix.outliers) / weights,
                      .bytes_per_second = measure_bandwidth()};
  const Tuning tuning = load_tuning(context.device());
  const Blas blas(context);
  for (const int batch : batches) {
    LinearReport::Batch result{
        .batch = batch,
        .microseconds = rig.time(rig.runner(tuning, batch), batch),
        .baseline_microseconds = std::numeric_limits<double>::infinity(),
        .floor_microseconds = 1e6 * static_cast<double>(matrix.bytes()) / timing.bytes_per_second,
        .path = path_name(rig.crossovers(tuning).path(batch))};
    const std::vector<Half> ours = download(rig.out(), static_cast<std::size_t>(batch) * rows, stream);
    if (each_path) result.paths = time_paths(context.device(), rig, batch);

    DenseProblem problem{.x = rig.x(),
                         .out = rig.out(),
                         .rows = rows,
                         .columns = planned.columns,
                         .tokens = batch,
                         .out_pitch = rows,
                         .dtype = dtype,
                         .float_out = false};
    for (int candidate = 0; candidate < Blas::candidates(); ++candidate) {
      const double microseconds = time_calls(timed_calls(dense_copies, batch), stream, [&](int i) {
        problem.weights = dense.data() + (i % dense_copies * dense_values);
        blas.multiply(problem, stream, candidate);
      });
      result.baseline_microseconds = std::min(result.baseline_microseconds, microseconds);
    }
    result.error = relative_error(ours, download(rig.out(), ours.size(), stream), dtype);
    timing.batches.push_back(std::move(result));
  }
  return timing;
}

}  // namespace halfweight::gpu
