#include <string_view>

#include "backend/devices.h"
#include "backend/timing.h"
#include "bench/batches.h"
#include "bench/profile.h"
#include "bench/synthetic/models.h"
#include "halfweight/bench.h"

namespace halfweight {
namespace {

constexpr int kMostTokens = 8192;

LinearReport measure(std::string_view name, const PlannedMatrix& planned, const TensorSource& tensors, DType dtype,
                     std::span<const int> batches, const EngineOptions& options, bool each_path) {
  const Device device = resolve_device(options.device);
  if (each_path) require_gpu(device, "the CPU has no paths to compare");
  LinearReport report = device == Device::kCuda ? gpu::time_linear(planned, tensors, dtype, batches, each_path)
                                                : cpu::time_linear(planned, tensors, dtype, batches);
  report.name = name;
  report.rows = planned.rows();
  report.columns = planned.columns;
  return report;
}

}  // namespace

LinearReport bench_linear(const MatrixShape& matrix, const std::vector<int>& batches, const EngineOptions& options,
                          bool each_path) {
  check_batches(batches, kMostTokens);
  SyntheticMatrix generated = synthetic_matrix(matrix.rows, matrix.columns, matrix.sparsity, matrix.mask);
  generated.planned.storage = storage_of(options);
  const DType dtype = options.dtype == DType::kAuto ? DType::kBFloat16 : options.dtype;
  return measure("synthetic", generated.planned, *generated.tensors, dtype, batches, options, each_path);
}

std::vector<LinearReport> bench_linear(const ModelSource& source, const std::vector<int>& batches,
                                       const EngineOptions& options, const Progress& progress, bool each_path) {
  check_batches(batches, kMostTokens);
  const Model model = open_model(source, options);
  Plan block = block_plans(model.plan).front();
  // A mixture's matrices have kernels of their own, which `bench_step` times.
  std::erase_if(block.matrices,
                [](const PlannedMatrix& each) { return each.holds_experts() || each.role == MatrixRole::kRouter; });
  const std::int64_t count = std::ssize(block.matrices);
  std::vector<LinearReport> reports;
  for (const PlannedMatrix& planned : block.matrices) {
    if (progress) progress("Timing", std::ssize(reports), count);
    reports.push_back(
        measure(label_of(planned.role), planned, *model.tensors, model.plan.dtype, batches, options, each_path));
  }
  if (progress) progress("Timing", count, count);
  return reports;
}

}  // namespace halfweight
