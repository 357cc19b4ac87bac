// The forms of quantized checkpoint. Each has a file that reads its config, and a layout with a reader for its tensors.
#pragma once

#include <array>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/quantized/quantized_tensor.h"

namespace halfweight {

/// The keys of a config that can say how its weights are stored. The first is the one in use today.
inline constexpr std::array kCompressionKeys = {"quantization_config", "compression_config", "quantization"};
/// Where AutoGPTQ saves its settings.
inline constexpr const char* kGptqConfigName = "quantize_config.json";

/// How a model's config says that its weights are stored, if it says so. Refuses by name a form that has no reader.
std::optional<QuantizationConfig> read_quantization(const JsonObject& config);
/// The same for a model's folder, where some libraries say it in a file of their own.
std::optional<QuantizationConfig> read_folder_quantization(const std::filesystem::path& folder);

/// Takes the parts of every quantized matrix out of `parts`. Also drops the scales of activations and of the KV cache,
/// which are not used. If there are such parts, it reads their config from the model's `folder`.
std::vector<std::unique_ptr<QuantizedTensor>> take_quantized_tensors(Parts& parts, const std::filesystem::path& folder);

/// Each of these is given the section of the config that describes the quantization.
QuantizationConfig read_awq_config(const JsonObject& section);
QuantizationConfig read_compressed_tensors_config(const JsonObject& section);
QuantizationConfig read_fp8_config(const JsonObject& section);
QuantizationConfig read_gptq_config(const JsonObject& section);
QuantizationConfig read_modelopt_config(const JsonObject& section);
QuantizationConfig read_mxfp4_config(const JsonObject& section);

/// Each of these takes one module's parts out of `parts`, and returns the module's weight.
std::unique_ptr<QuantizedTensor> take_awq_tensor(Parts& parts, const std::string& module,
                                                 const QuantizedContext& context);
std::unique_ptr<QuantizedTensor> take_gptq_tensor(Parts& parts, const std::string& module,
                                                  const QuantizedContext& context);
std::unique_ptr<QuantizedTensor> take_row_major_tensor(Parts& parts, const std::string& module,
                                                       const QuantizedContext& context);

/// The same for a tensor that holds all of a layer's experts, and is called `name` when it is plain.
std::unique_ptr<QuantizedTensor> take_mxfp4_tensor(Parts& parts, const std::string& name,
                                                   const QuantizedContext& context);
std::unique_ptr<QuantizedTensor> take_row_major_experts(Parts& parts, const std::string& name,
                                                        const QuantizedContext& context);

}  // namespace halfweight
