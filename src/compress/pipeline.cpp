#include "compress/pipeline.h"

#include <algorithm>
#include <future>
#include <map>
#include <optional>
#include <thread>
#include <utility>

#include "backend/devices.h"
#include "base/clock.h"
#include "base/text.h"
#include "compress/self_calibration.h"

namespace halfweight {
namespace {

// The experts' Hessians take at most a quarter of the free memory, and so do their solvers. The rest is for the weights
// of the blocks in flight.
constexpr std::int64_t kHessianShare = 4;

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

// Copies all but the blocks' matrices. What the model uses is checked to be finite, so that the output loads.
void copy_dense_tensors(const Pipeline& pipeline, const Plan& plan, const Checkpoint& checkpoint,
                        CheckpointWriter& writer, const Progress& progress) {
  std::map<std::string, TensorRole> roles;
  for (const PlannedTensor& tensor : tensors_of(plan)) roles[tensor.name] = tensor.role;
  std::vector<const TensorInfo*> dense = checkpoint.tensors();
  std::erase_if(dense, [&](const TensorInfo* tensor) {
    const auto role = roles.find(tensor->name);
    return pipeline.packing.parts.contains(tensor->name) ||
           (role != roles.end() && role->second == TensorRole::kBlockMatrix);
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
  write_moves(pipeline.moves, checkpoint, writer);
}

void count_experts(std::span<const std::int64_t> expert_tokens, CompressionReport& report) {
  for (const std::int64_t tokens : expert_tokens) {
    ++report.calibrated_experts;
    if (tokens < kFlatPriorTokens) ++report.seldom_reached_experts;
    if (tokens == 0) ++report.unreached_experts;
  }
}

std::string seldom_reached_notice(const CompressionReport& report) {
  return text(report.seldom_reached_experts, " of the ", report.calibrated_experts, " experts got fewer than ",
              kFlatPriorTokens, " calibration tokens",
              report.unreached_experts > 0 ? text(", and ", report.unreached_experts, " of those got none") : "",
              ", so the inputs of their whole layer and the sizes of their weights stood in; more --samples, or more ",
              "varied text, may give a better model");
}

// `calibration` is null if the method needs none.
void change_blocks(const Pipeline& pipeline, std::span<const Plan> blocks, const Checkpoint& checkpoint,
                   Calibration* calibration, const Progress& progress, CheckpointWriter& writer,
                   CompressionReport& report) {
  // While one block is changed, another thread writes the block before it and then reads the block after it.
  using Weights = std::unique_ptr<BlockWeights>;
  const auto exchange = [&](Weights finished, std::size_t next) -> Weights {
    if (finished) pipeline.write(*finished, writer);
    finished.reset();
    return next < blocks.size() ? std::make_unique<BlockWeights>(blocks[next], checkpoint) : nullptr;
  };

  // Progress counts the batches of each block's two passes, so the time left is known before the first block ends.
  const std::int64_t steps = 1 + (calibration != nullptr ? 2 * calibration->batches() : 0);
  Stage stage{&progress, pipeline.stage, steps * std::ssize(blocks)};
  const Tick step = [&] { stage.advance(); };
  const Tick poll = [&, caller = std::this_thread::get_id()] {
    if (std::this_thread::get_id() == caller) stage.report();
  };
  stage.report();
  const std::int64_t hessian_bytes = calibration != nullptr ? calibration->workbench().free_bytes() / kHessianShare : 0;
  int overdamped = 0;
  Weights finished;
  Weights weights = exchange(nullptr, 0);
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    std::future<Weights> next = std::async(std::launch::async, exchange, std::move(finished), i + 1);
    const BlockResult result = pipeline.method({weights.get(), calibration, hessian_bytes, step, poll});
    overdamped += result.overdamped;
    report.zeros += result.zeros;
    count_experts(result.expert_tokens, report);
    for (const StoredMatrix& matrix : weights->matrices()) {
      report.weights += matrix.info.elements();
      ++report.matrices;
    }
    if (calibration != nullptr && i + 1 < blocks.size()) calibration->advance(weights->plan(), *weights, step);
    finished = std::exchange(weights, next.get());
    stage.done = steps * static_cast<std::int64_t>(i + 1);
    stage.report();
  }
  exchange(std::move(finished), blocks.size());
  if (overdamped > 0) {
    report.notices.push_back(text(overdamped, " of the Hessians needed more than the usual damping; ",
                                  "more calibration text may give a better model"));
  }
  if (report.seldom_reached_experts > 0) report.notices.push_back(seldom_reached_notice(report));
}

}  // namespace

CompressionReport run_pipeline(const Pipeline& pipeline, const CheckpointModel& source,
                               const std::filesystem::path& output, const CalibrationOptions& options,
                               const Progress& progress) {
  const auto start = Clock::now();
  const Model& model = source.model;
  const Checkpoint& checkpoint = *source.checkpoint;
  CompressionReport report;
  if (pipeline.needs_calibration) {
    report.device = resolve_device(options.device);
    report.notices = device_notices(options.device);
  }
  CheckpointWriter writer(checkpoint, output, pipeline.tokenizer, pipeline.packing);

  std::optional<Calibration> calibration;
  if (pipeline.needs_calibration) {
    const Windows windows = options.windows.empty()
                                ? write_calibration(checkpoint.folder(), model, report.device, options, progress)
                                : options.windows;
    calibration.emplace(model, windows, report.device, progress, pipeline.follows_source);
    report.calibration_windows = calibration->windows();
    report.calibration_tokens = calibration->tokens();
    for (const std::string& notice : model.notices) report.notices.push_back("in calibration, " + notice);
  }
  copy_dense_tensors(pipeline, model.plan, checkpoint, writer, progress);
  change_blocks(pipeline, block_plans(model.plan), checkpoint, calibration ? &*calibration : nullptr, progress, writer,
                report);

  report.bytes = writer.publish();
  report.seconds = seconds_since(start);
  return report;
}

}  // namespace halfweight
