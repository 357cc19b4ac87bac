#include <array>
#include <string_view>

#include "backend/backend.h"
#include "backend/linear_timing.h"
#include "bench/batches.h"
#include "halfweight/bench.h"
#include "model/synthetic.h"

namespace halfweight {
namespace {

constexpr int kLargestBatch = 8192;

LinearReport measure(std::string_view name, const Linear& linear, const TensorSource& tensors, DType dtype,
                     std::span<const int> batches, const EngineOptions& options) {
  LinearReport report = time_linear(resolve_device(options.device), linear, tensors, dtype, options.format, batches);
  report.name = name;
  report.rows = linear.rows();
  report.columns = linear.columns;
  return report;
}

}  // namespace

LinearReport bench_linear(const MatrixShape& matrix, const std::vector<int>& batches, const EngineOptions& options) {
  check_batches(batches, kLargestBatch);
  const SyntheticMatrix generated = synthetic_matrix(matrix.rows, matrix.columns, matrix.sparsity);
  const DType dtype = options.dtype == DType::kAuto ? DType::kBFloat16 : options.dtype;
  return measure("synthetic", generated.linear, *generated.tensors, dtype, batches, options);
}

std::vector<LinearReport> bench_linear(const ModelSource& source, const std::vector<int>& batches,
                                       const EngineOptions& options, const Progress& progress) {
  // The operations that follow a plan's embedding.
  constexpr std::array<std::string_view, 4> kNames = {"qkv", "attention output", "gate and up", "down"};
  check_batches(batches, kLargestBatch);
  const Model model = open_model(source, options.dtype);
  std::vector<LinearReport> reports;
  for (const std::string_view name : kNames) {
    if (progress) progress("Timing", std::ssize(reports), std::ssize(kNames));
    const Linear& linear = matrix_of(model.plan.operations.at(1 + reports.size()));
    reports.push_back(measure(name, linear, *model.tensors, model.plan.dtype, batches, options));
  }
  if (progress) progress("Timing", std::ssize(reports), std::ssize(kNames));
  return reports;
}

}  // namespace halfweight
