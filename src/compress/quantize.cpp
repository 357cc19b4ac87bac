#include "halfweight/quantize.h"

#include <algorithm>
#include <cctype>
#include <iterator>
#include <set>
#include <string>
#include <vector>

#include "base/parallel.h"
#include "base/text.h"
#include "compress/drift.h"
#include "compress/pipeline.h"
#include "compress/quantized_writer.h"

namespace halfweight {
namespace {

// The head, and the projections that some models have around their blocks.
std::vector<std::string> outer_modules(const Plan& plan) {
  std::vector<std::string> modules = {"lm_head"};  // A tied head has no tensor of its own.
  for (const PlannedMatrix& matrix : plan.matrices) {
    const std::string module = module_of(matrix.parts.front().weight);
    if (matrix.in_block || matrix.is_table() || matrix.tied_to || module == modules.front()) continue;
    modules.push_back(pattern_of_last_name(module));
  }
  return modules;
}

// Patterns for the parts of a multimodal model that the plan does not use, such as "vision_tower". Libraries differ in
// what they put before such a name.
std::set<std::string> unplanned_patterns(const CheckpointModel& source) {
  std::set<std::string> patterns;
  for (std::string_view name : unplanned_modules(source)) {
    if (name.ends_with("lm_head")) continue;
    if (name.starts_with("model.")) name.remove_prefix(name.find('.') + 1);
    const std::string_view module = name.substr(0, name.find('.'));
    const auto is_plain = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
    if (std::ranges::all_of(module, is_plain)) patterns.insert(text(R"(re:(.*\.)?)", module, R"((\..*)?$)"));
  }
  return patterns;
}

QuantizedLayers layers_of(const CheckpointModel& source, const QuantizeOptions& options) {
  const Plan& plan = source.model.plan;
  std::vector<int> widths;
  for (const PlannedMatrix& matrix : plan.matrices) {
    if (matrix.is_compressible()) widths.push_back(matrix.columns);
  }
  QuantizedLayers layers{.quantization = choose_quantization(options.values, options.group_size, widths),
                         .plain_modules = outer_modules(plan)};
  std::ranges::copy(unplanned_patterns(source), std::back_inserter(layers.plain_modules));
  for (const PlannedTensor& tensor : tensors_of(plan)) {
    if (tensor.role == TensorRole::kBlockMatrix) layers.matrices.push_back(tensor.name);
  }
  return layers;
}

}  // namespace

QuantizeReport quantize(const std::filesystem::path& model, const std::filesystem::path& output,
                        const QuantizeOptions& options, const Progress& progress) {
  const CheckpointModel source = open_checkpoint(model, options.calibration.dtype);
  source.checkpoint->require_original_weights("quantize");
  const QuantizedTensors tensors(*source.checkpoint, layers_of(source, options), moves_to_separate_experts(source));
  const auto write = [&](BlockWeights& block, CheckpointWriter& writer) {
    parallel_for(std::ssize(block.matrices()), [&](std::int64_t i) {
      const StoredMatrix& matrix = block.matrices()[i];
      tensors.write(matrix.place, matrix.quantized, writer);
    });
  };
  const auto corrects_drift = [](const Block& block) { return drift_corrector(block).has_value(); };
  const Pipeline pipeline{.stage = "Quantizing blocks",
                          .method = gptq_method(tensors.quantization()),
                          .follows_source = std::ranges::any_of(source.model.plan.blocks, corrects_drift),
                          .tokenizer = options.tokenizer,
                          .packing = tensors.packing(),
                          .moves = tensors.moves(),
                          .write = write};
  QuantizeReport report{run_pipeline(pipeline, source, output, options.calibration, progress), options.values,
                        tensors.quantization().group_size};
  if (tensors.packing().has_foreign_experts) {
    report.notices.push_back(text("transformers cannot read quantized experts of a ", source.model.family,
                                  " model; `halfweight unpack` writes a 16-bit copy that it can"));
  }
  if (options.values == Values::kFp8 && report.calibrated_experts > 0) {
    report.notices.emplace_back("vLLM refuses experts whose weights alone are FP8; it takes --values int4");
  }
  return report;
}

}  // namespace halfweight
