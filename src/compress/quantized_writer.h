// Writes quantized matrices as compressed-tensors does: int4 as `pack-quantized`, and FP8 as `float-quantized`.
#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/checkpoint_writer.h"
#include "format/quantized.h"

namespace halfweight {

/// How matrices of these widths are written, given the `values` and `group_size` of a `QuantizeOptions`. Refuses groups
/// that do not divide every width, since neither transformers nor vLLM would load those.
///
/// There are no zero points. An int4 scale has a sign instead, which turns the longer side of the grid, -8 to 7, to
/// the group's largest weight. Zero points would remove about a tenth of the error, at 1% of the size, but they slow
/// the kernels, and transformers fails to load them with compressed-tensors 0.20.
///
/// compressed-tensors, Marlin and Machete multiply by a scale as the signed float that it is. The exception is vLLM's
/// opt-in VLLM_MARLIN_INPUT_DTYPE=int8, which turns scales into integers and needs them to be positive.
format::Quantization choose_quantization(Values values, int group_size, std::span<const int> widths);

/// The quantized part of a checkpoint.
struct QuantizedLayers {
  /// From `choose_quantization`.
  format::Quantization quantization;
  /// The names of the tensors that are quantized, each of which ends with ".weight".
  std::vector<std::string> matrices;
  /// The model's other linear layers, as module names or as compressed-tensors' "re:" patterns.
  std::vector<std::string> plain_modules;
};

/// The tensors that take the place of `matrix`.
std::vector<TensorInfo> quantized_parts(const TensorInfo& matrix, const format::Quantization& quantization);
/// The JSON of the `quantization_config`. `plain_modules` is as in `QuantizedLayers`.
std::string quantization_config(const format::Quantization& quantization, std::span<const std::string> plain_modules);

/// Writes the tensors that take the place of `matrix`. Each scale must be a value of the matrix's type.
void write_quantized(const TensorInfo& matrix, const format::Quantization& quantization,
                     const format::QuantizedRows& rows, CheckpointWriter& writer);

/// Copies the checkpoint in the folder `model` to the new folder `output`, with each of the layers' matrices replaced
/// by what `levels_of` returns for its name. The model need not be one that the engine can run.
void write_quantized_copy(const std::filesystem::path& model, const std::filesystem::path& output,
                          const QuantizedLayers& layers,
                          const std::function<format::QuantizedRows(const std::string&)>& levels_of);

}  // namespace halfweight
