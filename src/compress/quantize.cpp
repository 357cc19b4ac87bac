#include "halfweight/quantize.h"

#include <algorithm>
#include <cctype>
#include <iterator>
#include <set>
#include <string>
#include <vector>

#include "base/text.h"
#include "compress/pipeline.h"
#include "compress/quantized_writer.h"

namespace halfweight {
namespace {

// The head, and the projections that some models have around their blocks. A checkpoint may lack the prefix that
// transformers gives their names, so each is matched by the last part of its name.
std::vector<std::string> plain_modules(const Plan& plan) {
  std::vector<std::string> modules = {"lm_head"};  // A tied head has no tensor of its own.
  for (const PlannedTensor& tensor : tensors_of(plan)) {
    const std::string module = tensor.name.substr(0, tensor.name.rfind('.'));
    if (tensor.role != TensorRole::kOuterMatrix || module == modules.front()) continue;
    modules.push_back(text("re:.*", module.substr(module.rfind('.') + 1), "$"));
  }
  return modules;
}

// The parts of a multimodal model that the plan does not use, such as "vision_tower". Libraries differ in what they put
// before such a name.
std::set<std::string> unplanned_modules(const Plan& plan, const Checkpoint& checkpoint) {
  std::set<std::string> planned;
  for (const PlannedTensor& tensor : tensors_of(plan)) planned.insert(tensor.name);
  std::set<std::string> modules;
  for (const TensorInfo* tensor : checkpoint.tensors()) {
    std::string_view name = tensor->name;
    if (tensor->shape.size() != 2 || planned.contains(tensor->name) || name.ends_with("lm_head.weight")) continue;
    if (name.starts_with("model.")) name.remove_prefix(name.find('.') + 1);
    const std::string_view module = name.substr(0, name.find('.'));
    const auto is_plain = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
    if (std::ranges::all_of(module, is_plain)) modules.insert(text(R"(re:(.*\.)?)", module, R"((\..*)?$)"));
  }
  return modules;
}

QuantizedLayers layers_of(const Plan& plan, const Checkpoint& checkpoint, const QuantizeOptions& options) {
  QuantizedLayers layers{.plain_modules = plain_modules(plan)};
  std::ranges::copy(unplanned_modules(plan, checkpoint), std::back_inserter(layers.plain_modules));
  std::vector<int> widths;
  for (const PlannedTensor& tensor : tensors_of(plan)) {
    if (tensor.role != TensorRole::kBlockMatrix) continue;
    layers.matrices.push_back(tensor.name);
    widths.push_back(static_cast<int>(tensor.shape.back()));
  }
  layers.quantization = choose_quantization(options.values, options.group_size, widths);
  return layers;
}

}  // namespace

QuantizeReport quantize(const std::filesystem::path& model, const std::filesystem::path& output,
                        const QuantizeOptions& options, const Progress& progress) {
  const CheckpointModel source = open_checkpoint(model, options.calibration.dtype);
  source.checkpoint->require_unquantized("quantize");
  const QuantizedLayers layers = layers_of(source.model.plan, *source.checkpoint, options);
  const auto write = [&](const StoredMatrix& matrix, CheckpointWriter& writer) {
    write_quantized(matrix.info, layers.quantization, matrix.quantized, writer);
  };
  const Pipeline pipeline{.stage = "Quantizing blocks",
                          .method = gptq_method(layers.quantization),
                          .tokenizer = options.tokenizer,
                          .packing = quantized_packing(*source.checkpoint, layers),
                          .write = write};
  return {run_pipeline(pipeline, source, output, options.calibration, progress), options.values,
          layers.quantization.group_size};
}

}  // namespace halfweight
