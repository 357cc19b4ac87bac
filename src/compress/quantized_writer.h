// Writes quantized matrices as compressed-tensors does: int4 as `pack-quantized`, and FP8 as `float-quantized`.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/checkpoint_writer.h"
#include "format/quantized.h"
#include "model/expert_layouts.h"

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
  /// The names of the tensors that are quantized. Each is fused experts, or else ends with ".weight".
  std::vector<std::string> matrices;
  /// The model's other linear layers but its routers, as module names or as compressed-tensors' "re:" patterns.
  std::vector<std::string> plain_modules;
};

/// A pattern for every module whose name ends as this one's does. A checkpoint may lack the prefix that transformers
/// gives its names.
std::string pattern_of_last_name(const std::string& module);

/// The tensors and the config of a quantized copy. No library reads fused experts in int4, so it has them one by one.
class QuantizedTensors {
 public:
  /// `experts` is from `moves_to_separate_experts`.
  QuantizedTensors(const Checkpoint& source, QuantizedLayers layers, ExpertMoves experts);

  [[nodiscard]] const format::Quantization& quantization() const { return quantization_; }
  [[nodiscard]] const Packing& packing() const { return packing_; }
  /// The tensors that the caller must write with `write_moves`.
  [[nodiscard]] std::span<const MovedPart> moves() const { return moves_; }
  /// The matrices of one of the source's tensors that are quantized.
  [[nodiscard]] std::vector<MatrixPart> matrices_in(const std::string& tensor) const;

  /// Writes the tensors that take the place of the source's matrix at `place`. Each scale must be a value of its type.
  void write(const MatrixPart& place, const format::QuantizedRows& rows, CheckpointWriter& writer) const;

 private:
  void add(const MatrixPart& place, const TensorInfo& target);

  format::Quantization quantization_;
  Packing packing_;
  std::vector<MovedPart> moves_;
  /// By the name of its tensor in the source and its first row there: a matrix's place, and its plain form in the copy.
  std::map<std::string, std::map<int, std::pair<MatrixPart, TensorInfo>>> matrices_;
};

/// Copies the checkpoint in the folder `model` to the new folder `output`, with each of the layers' matrices replaced
/// by what `levels_of` returns for its name. The rows of fused experts are their outputs, through all experts. Unless
/// it has those, the model need not be one that the engine can run.
void write_quantized_copy(const std::filesystem::path& model, const std::filesystem::path& output,
                          const QuantizedLayers& layers,
                          const std::function<format::QuantizedRows(const std::string&)>& levels_of);

}  // namespace halfweight
