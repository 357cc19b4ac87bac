#include "halfweight/prune.h"

#include <algorithm>
#include <map>
#include <optional>

#include "backend/backend.h"
#include "base/clock.h"
#include "checkpoint/checkpoint_writer.h"
#include "model/decoder.h"
#include "prune/masks.h"
#include "prune/self_calibration.h"

namespace halfweight {
namespace {

constexpr std::int64_t kElementsPerCopy = 1 << 21;

// Counts through a stage. Saying the same count again lets the caller cancel in the middle of a long step.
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

// Copies all that is not pruned, and checks what the model reads of it, so that the output is known to load.
void copy_dense_tensors(const Plan& plan, const Checkpoint& checkpoint, CheckpointWriter& writer,
                        const Progress& progress) {
  std::map<std::string, TensorRole> roles;
  for (const PlannedTensor& tensor : tensors_of(plan)) roles[tensor.name] = tensor.role;
  std::vector<const TensorInfo*> dense;
  for (const SafetensorsFile& shard : checkpoint.files()) {
    for (const StoredTensor& tensor : shard.tensors) {
      const auto role = roles.find(tensor.info.name);
      if (role == roles.end() || role->second != TensorRole::kBlockMatrix) dense.push_back(&tensor.info);
    }
  }

  Stage stage{&progress, "Copying dense tensors", std::ssize(dense)};
  std::vector<float> values(kElementsPerCopy);
  for (const TensorInfo* tensor : dense) {
    for (std::int64_t first = 0; first < tensor->elements(); first += kElementsPerCopy) {
      const std::int64_t count = std::min(kElementsPerCopy, tensor->elements() - first);
      const std::span<const std::byte> bytes = checkpoint.stored(tensor->name, first, count);
      if (roles.contains(tensor->name)) convert(*tensor, bytes, std::span(values).first(count));
      writer.write(tensor->name, bytes);
      checkpoint.release_pages();
    }
    stage.advance();
  }
}

// Every matrix of a block is scored on the dense block's activations, as in the papers.
std::int64_t prune_calibrated(const Plan& block, BlockWeights& weights, Calibration& calibration, PruneMethod method,
                              Sparsity sparsity) {
  const Taps taps = calibration.measure(block, weights);
  if (method == PruneMethod::kRia) return prune_by_ria(weights.matrices(), taps, sparsity);
  std::int64_t zeros = 0;
  for (StoredMatrix& matrix : weights.matrices()) zeros += prune_by_wanda(matrix, taps[matrix.operation], sparsity);
  return zeros;
}

}  // namespace

PruneReport prune(const std::filesystem::path& model, const std::filesystem::path& output, const PruneOptions& options,
                  const Progress& progress) {
  const auto start = Clock::now();
  const Sparsity sparsity = checked_sparsity(options);
  const bool calibrated = options.method != PruneMethod::kMagnitude;
  PruneReport report{.device = calibrated ? resolve_device(options.device) : Device::kCpu};
  const Model source = open_model(model, options.dtype);
  const auto& checkpoint = dynamic_cast<const Checkpoint&>(*source.tensors);
  CheckpointWriter writer(checkpoint, output, options.tokenizer);

  const std::vector<Plan> blocks = block_plans(source.plan);
  Stage stage{&progress, "Pruning blocks", std::ssize(blocks)};
  std::optional<Calibration> calibration;
  if (calibrated) {
    const Windows windows = options.calibration.empty()
                                ? write_calibration(model, source, report.device, options, progress)
                                : options.calibration;
    calibration.emplace(source, windows, report.device, [&stage] { stage.report(); });
    report.calibration_windows = calibration->windows();
    report.calibration_tokens = calibration->tokens();
    for (const std::string& notice : source.notices) report.notices.push_back("in calibration, " + notice);
  } else if (!options.calibration.empty()) {
    report.notices.emplace_back("magnitude pruning does not use the calibration text");
  }
  copy_dense_tensors(source.plan, checkpoint, writer, progress);

  stage.report();
  for (const Plan& block : blocks) {
    BlockWeights weights(block, checkpoint);
    report.zeros += calibration ? prune_calibrated(block, weights, *calibration, options.method, sparsity)
                                : prune_by_magnitude(weights.matrices(), sparsity);
    if (calibration && &block != &blocks.back()) calibration->advance(block, weights);
    for (const StoredMatrix& matrix : weights.matrices()) {
      writer.write(matrix.info.name, matrix.bytes);
      ++report.matrices;
      report.weights += matrix.info.elements();
    }
    stage.advance();
  }

  report.bytes = writer.publish();
  report.seconds = seconds_since(start);
  return report;
}

}  // namespace halfweight
