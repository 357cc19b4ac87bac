#include <string_view>

#include "backend/backend.h"
#include "backend/linear_timing.h"
#include "bench/batches.h"
#include "bench/profile.h"
#include "halfweight/bench.h"
#include "model/decoder.h"
#include "model/synthetic.h"

namespace halfweight {
namespace {

constexpr int kMostTokens = 8192;

LinearReport measure(std::string_view name, const Linear& linear, const TensorSource& tensors, DType dtype,
                     std::span<const int> batches, const EngineOptions& options, bool each_path) {
  LinearReport report =
      time_linear(resolve_device(options.device), linear, tensors, dtype, storage_of(options), batches, each_path);
  report.name = name;
  report.rows = linear.rows();
  report.columns = linear.columns;
  return report;
}

}  // namespace

LinearReport bench_linear(const MatrixShape& matrix, const std::vector<int>& batches, const EngineOptions& options,
                          bool each_path) {
  check_batches(batches, kMostTokens);
  const SyntheticMatrix generated = synthetic_matrix(matrix.rows, matrix.columns, matrix.sparsity, matrix.mask);
  const DType dtype = options.dtype == DType::kAuto ? DType::kBFloat16 : options.dtype;
  return measure("synthetic", generated.linear, *generated.tensors, dtype, batches, options, each_path);
}

std::vector<LinearReport> bench_linear(const ModelSource& source, const std::vector<int>& batches,
                                       const EngineOptions& options, const Progress& progress, bool each_path) {
  check_batches(batches, kMostTokens);
  const Model model = open_model(source, options.dtype);
  const Plan block = block_plans(model.plan).front();
  const std::int64_t count = std::ssize(block.operations);
  std::vector<LinearReport> reports;
  for (const Operation& operation : block.operations) {
    if (progress) progress("Timing", std::ssize(reports), count);
    reports.push_back(measure(matrix_name(block, reports.size()), matrix_of(operation), *model.tensors,
                              model.plan.dtype, batches, options, each_path));
  }
  if (progress) progress("Timing", count, count);
  return reports;
}

}  // namespace halfweight
