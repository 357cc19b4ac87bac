// The configs of the forms that store only FP8 weights: `fp8` (DeepSeek, Qwen and AutoFP8), Meta's `fbgemm_fp8`, and
// NVIDIA's ModelOpt. row_major.cpp reads their tensors.
#include "checkpoint/quantized/forms.h"

namespace halfweight {
namespace {

// All these forms round activations to FP8 too. The shape of a module's scales tells a scale for the tensor from one
// for each row.
QuantizationConfig tensor_or_row_scales() {
  return {.schemes = {{.type = LevelType::kFp8, .block_rows = 0}, {.type = LevelType::kFp8, .block_rows = 1}},
          .has_fp8_activations = true};
}

}  // namespace

QuantizationConfig read_fp8_config(const JsonObject& section) {
  if (read_name(section, "fmt", "e4m3") != "e4m3") section.refuse("fmt", kNoReader);
  // GPTQModel's FP8 has the same tensor names, but divides by its scales where the others multiply.
  if (section.is_set("weight_scale_method")) section.refuse("weight_scale_method", kNoReader);
  QuantizationConfig config = tensor_or_row_scales();
  if (section.is_set("weight_block_size")) {
    config.schemes.push_back(read_block_scheme(section, "weight_block_size", LevelType::kFp8));
  }
  return config;
}

QuantizationConfig read_modelopt_config(const JsonObject& section) {
  const JsonObject settings = section.is_set("quantization") ? section.object("quantization") : section;
  if (!settings.is_set("quant_algo")) return {};  // Only the KV cache is quantized.
  const std::string algorithm = read_name(settings, "quant_algo", "");
  if (algorithm != "fp8" && algorithm != "fp8_per_channel_per_token") settings.refuse("quant_algo", kNoReader);
  return tensor_or_row_scales();
}

}  // namespace halfweight
