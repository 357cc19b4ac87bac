#include "halfweight/prune.h"

#include "base/text.h"
#include "compress/pipeline.h"
#include "engine/validation.h"

namespace halfweight {
namespace {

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

}  // namespace

CalibrationOptions PruneOptions::calibration_options() const {
  return {.device = device,
          .dtype = dtype,
          .windows = calibration,
          .samples = samples,
          .window = window,
          .seed = seed,
          .token_count = token_count,
          .prompt_start = prompt_start,
          .write = write_calibration};
}

CalibrationSize text_calibration_size(const std::filesystem::path& model, const PruneOptions& options) {
  return calibration_size(model, options.calibration_options());
}

PruneReport prune(const std::filesystem::path& model, const std::filesystem::path& output, const PruneOptions& options,
                  const Progress& progress) {
  const PruneMethod method = options.method == PruneMethod::kAuto ? PruneMethod::kAdmm : options.method;
  const Pipeline pipeline{.stage = "Pruning blocks",
                          .method = pruning_method(method, checked_sparsity(options)),
                          .needs_calibration = method != PruneMethod::kMagnitude,
                          .tokenizer = options.tokenizer,
                          .write = &BlockWeights::write};
  const CheckpointModel source = open_checkpoint(model, options.dtype);
  source.checkpoint->require_original_weights("prune");
  PruneReport report{run_pipeline(pipeline, source, output, options.calibration_options(), progress), method};
  if (!pipeline.needs_calibration && !options.calibration.empty()) {
    report.notices.emplace_back("magnitude pruning does not use the calibration text");
  }
  return report;
}

}  // namespace halfweight
