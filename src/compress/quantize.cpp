#include "halfweight/quantize.h"

#include <algorithm>
#include <cctype>
#include <iterator>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/parallel.h"
#include "base/text.h"
#include "compress/pipeline.h"
#include "compress/quantized_writer.h"

namespace halfweight {
namespace {

// The head, the routers, and the projections that some models have around their blocks. A checkpoint may lack the
// prefix that transformers gives their names, so each is matched by the last part of its name.
std::vector<std::string> plain_modules(const Plan& plan) {
  std::vector<std::string> modules = {"lm_head"};  // A tied head has no tensor of its own.
  for (const PlannedTensor& tensor : tensors_of(plan)) {
    const std::string module = tensor.name.substr(0, tensor.name.rfind('.'));
    if (tensor.role != TensorRole::kOuterMatrix || module == modules.front()) continue;
    const std::string pattern = text("re:.*", module.substr(module.rfind('.') + 1), "$");
    if (std::ranges::count(modules, pattern) == 0) modules.push_back(pattern);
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
    const bool is_matrix = tensor->shape.size() == 2 && name.ends_with(".weight");
    if (!is_matrix || planned.contains(tensor->name) || name.ends_with("lm_head.weight")) continue;
    if (name.starts_with("model.")) name.remove_prefix(name.find('.') + 1);
    const std::string_view module = name.substr(0, name.find('.'));
    const auto is_plain = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
    if (std::ranges::all_of(module, is_plain)) modules.insert(text(R"(re:(.*\.)?)", module, R"((\..*)?$)"));
  }
  return modules;
}

// A matrix of the source, as its tensor's name and its first row there.
using Place = std::pair<std::string, int>;

// How the output holds the model. No library reads fused experts in int4, so experts are always written one by one.
struct Layout {
  format::Quantization quantization;
  std::map<Place, TensorInfo> matrices;
  Packing packing;
};

SeparateExperts output_plan(const CheckpointModel& source) {
  const Plan& plan = source.model.plan;
  if (std::ranges::none_of(plan.matrices, &PlannedMatrix::holds_experts)) return {plan, true};
  std::optional<SeparateExperts> separate = separate_experts(source);
  if (separate) return std::move(*separate);
  throw Error(
      text(source.checkpoint->folder(), " is a ", source.model.family, " model, whose experts neither ",
           "transformers nor vLLM would read in the formats that this command writes; give --values to `serve` ",
           "or `generate` to round them as they load, or use a release of the model in MXFP4"));
}

Layout layout_of(const CheckpointModel& source, const QuantizeOptions& options) {
  const Plan& plan = source.model.plan;
  const SeparateExperts output = output_plan(source);
  std::vector<int> widths;
  for (const PlannedMatrix& matrix : plan.matrices) {
    if (matrix.is_compressible()) widths.push_back(matrix.columns);
  }
  Layout layout{.quantization = choose_quantization(options.values, options.group_size, widths)};
  std::vector<std::string> plain = plain_modules(output.plan);
  std::ranges::copy(unplanned_modules(plan, *source.checkpoint), std::back_inserter(plain));
  layout.packing = {.config = quantization_config(layout.quantization, plain),
                    .has_foreign_experts = !output.loads_in_transformers};

  for (MatrixId id = 0; id < plan.matrices.size(); ++id) {
    const PlannedMatrix& matrix = plan.matrices[id];
    for (std::size_t i = 0; const MatrixPart& to : output.plan.matrices[id].parts) {
      const MatrixPart& from = matrix.parts[i++];
      if (matrix.role == MatrixRole::kRouter) layout.packing.renamed[from.weight] = to.weight;
      if (!matrix.is_compressible() || to.first_row > 0) continue;
      TensorInfo& written = layout.matrices[{from.weight, from.first_row}] = source.checkpoint->info(from.weight);
      written.name = to.weight;
      if (matrix.holds_experts()) written.shape = {to.rows, matrix.columns};
      std::ranges::move(quantized_parts(written, layout.quantization),
                        std::back_inserter(layout.packing.parts[from.weight]));
    }
  }
  return layout;
}

}  // namespace

QuantizeReport quantize(const std::filesystem::path& model, const std::filesystem::path& output,
                        const QuantizeOptions& options, const Progress& progress) {
  const CheckpointModel source = open_checkpoint(model, options.calibration.dtype);
  source.checkpoint->require_unquantized("quantize");
  const Layout layout = layout_of(source, options);
  const auto write = [&](BlockWeights& block, CheckpointWriter& writer) {
    parallel_for(std::ssize(block.matrices()), [&](std::int64_t i) {
      const StoredMatrix& matrix = block.matrices()[i];
      write_quantized(layout.matrices.at({matrix.place.weight, matrix.place.first_row}), layout.quantization,
                      matrix.quantized, writer);
    });
  };
  const Pipeline pipeline{.stage = "Quantizing blocks",
                          .method = gptq_method(layout.quantization),
                          .tokenizer = options.tokenizer,
                          .packing = layout.packing,
                          .write = write};
  QuantizeReport report{run_pipeline(pipeline, source, output, options.calibration, progress), options.values,
                        layout.quantization.group_size};
  if (layout.packing.has_foreign_experts) {
    report.notices.push_back(text("transformers cannot read quantized experts of a ", source.model.family,
                                  " model, and will refuse the output"));
  }
  if (options.values == Values::kFp8 && report.calibrated_experts > 0) {
    report.notices.emplace_back("vLLM refuses experts whose weights alone are FP8; it takes --values int4");
  }
  return report;
}

}  // namespace halfweight
