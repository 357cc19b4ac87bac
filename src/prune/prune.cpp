#include "halfweight/prune.h"

#include <future>
#include <map>
#include <optional>
#include <utility>

#include "backend/devices.h"
#include "base/clock.h"
#include "base/parallel.h"
#include "base/text.h"
#include "checkpoint/checkpoint_writer.h"
#include "engine/validation.h"
#include "prune/methods.h"
#include "prune/self_calibration.h"

namespace halfweight {
namespace {

// Reports the progress of one stage. Repeating the same count gives the caller a chance to cancel during long work.
struct Stage {
  const Progress* progress;
  std::string_view name;
  std::int64_t total = 0;
  std::int64_t done = 0;

  void report() const {
    if (*progress) (*progress)(name, done, total);
  }
  void advance() {
    ++done;
    report();
  }
};

Sparsity checked_sparsity(const PruneOptions& options) {
  if (!options.pattern) {
    check_sparsity(options.sparsity);
    return options.sparsity;
  }
  const auto [kept, group] = *options.pattern;
  if (kept < 1 || kept > group || group > pruning::kLargestPattern) {
    throw InvalidArgument(text("sparsity is ", kept, ":", group,
                               "; N:M keeps N of every M weights, so give N from 1 to M, and M up to ",
                               pruning::kLargestPattern, ", such as 2:4"));
  }
  return *options.pattern;
}

// Copies every tensor that is not pruned. Those that the model uses are checked to be finite, so that the output loads.
void copy_dense_tensors(const Plan& plan, const Checkpoint& checkpoint, CheckpointWriter& writer,
                        const Progress& progress) {
  std::map<std::string, TensorRole> roles;
  for (const PlannedTensor& tensor : tensors_of(plan)) roles[tensor.name] = tensor.role;
  std::vector<const TensorInfo*> dense = checkpoint.tensors();
  std::erase_if(dense, [&](const TensorInfo* tensor) {
    const auto role = roles.find(tensor->name);
    return role != roles.end() && role->second == TensorRole::kBlockMatrix;
  });

  Stage stage{&progress, "Copying dense tensors", std::ssize(dense)};
  std::vector<float> values;
  for (const TensorInfo* tensor : dense) {
    writer.copy(*tensor, [&](std::span<const std::byte> bytes) {
      if (!roles.contains(tensor->name)) return;
      values.resize(bytes.size() / tensor->type.bytes);
      convert(*tensor, bytes, values);
    });
    stage.advance();
  }
}

// Prunes a model's blocks in order, by the report's method. `calibration` is null for magnitude pruning.
void prune_blocks(std::span<const Plan> blocks, const Checkpoint& checkpoint, Sparsity sparsity,
                  Calibration* calibration, const Progress& progress, CheckpointWriter& writer, PruneReport& report) {
  // While one block is pruned, another thread writes the block before it and then reads the block after it.
  using Weights = std::unique_ptr<BlockWeights>;
  const auto exchange = [&](Weights finished, std::size_t next) -> Weights {
    if (finished) {
      const std::span<StoredMatrix> matrices = finished->matrices();
      parallel_for(std::ssize(matrices),
                   [&](std::int64_t i) { writer.write(matrices[i].info.name, matrices[i].bytes); });
      finished.reset();
    }
    return next < blocks.size() ? std::make_unique<BlockWeights>(blocks[next], checkpoint) : nullptr;
  };

  // Progress counts the batches of each block's two passes, so the time left is known before the first block ends.
  const std::int64_t steps = 1 + (calibration != nullptr ? 2 * calibration->batches() : 0);
  Stage stage{&progress, "Pruning blocks", steps * std::ssize(blocks)};
  const Tick step = [&] { stage.advance(); };
  const Tick poll = [&] { stage.report(); };
  stage.report();
  int overdamped = 0;
  Weights finished;
  Weights weights = exchange(nullptr, 0);
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    std::future<Weights> next = std::async(std::launch::async, exchange, std::move(finished), i + 1);
    const BlockResult result = method_of(report.method)({&blocks[i], weights.get(), calibration, sparsity, step, poll});
    overdamped += result.overdamped;
    report.zeros += result.zeros;
    for (const StoredMatrix& matrix : weights->matrices()) {
      report.weights += matrix.info.elements();
      ++report.matrices;
    }
    if (calibration != nullptr && i + 1 < blocks.size()) calibration->advance(blocks[i], *weights, step);
    finished = std::exchange(weights, next.get());
    stage.done = steps * static_cast<std::int64_t>(i + 1);
    stage.report();
  }
  exchange(std::move(finished), blocks.size());
  if (overdamped > 0) {
    report.notices.push_back(text(overdamped, " of the Hessians needed more than the usual damping; ",
                                  "more calibration text may give a better model"));
  }
}

}  // namespace

PruneReport prune(const std::filesystem::path& model, const std::filesystem::path& output, const PruneOptions& options,
                  const Progress& progress) {
  const auto start = Clock::now();
  const Sparsity sparsity = checked_sparsity(options);
  const bool calibrated = options.method != PruneMethod::kMagnitude;
  PruneReport report{.device = calibrated ? resolve_device(options.device) : Device::kCpu};
  if (calibrated) report.notices = device_notices(options.device);
  report.method = options.method == PruneMethod::kAuto ? PruneMethod::kAdmm : options.method;
  const auto [source, opened] = open_checkpoint(model, options.dtype);
  const Checkpoint& checkpoint = *opened;
  CheckpointWriter writer(checkpoint, output, options.tokenizer);

  std::optional<Calibration> calibration;
  if (calibrated) {
    const Windows windows = options.calibration.empty()
                                ? write_calibration(model, source, report.device, options, progress)
                                : options.calibration;
    calibration.emplace(source, windows, report.device, progress);
    report.calibration_windows = calibration->windows();
    report.calibration_tokens = calibration->tokens();
    for (const std::string& notice : source.notices) report.notices.push_back("in calibration, " + notice);
  } else if (!options.calibration.empty()) {
    report.notices.emplace_back("magnitude pruning does not use the calibration text");
  }
  copy_dense_tensors(source.plan, checkpoint, writer, progress);
  prune_blocks(block_plans(source.plan), checkpoint, sparsity, calibration ? &*calibration : nullptr, progress, writer,
               report);

  report.bytes = writer.publish();
  report.seconds = seconds_since(start);
  return report;
}

}  // namespace halfweight
