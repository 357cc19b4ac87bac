#pragma once

#include <filesystem>

#include "halfweight/compression.h"  // IWYU pragma: export
#include "halfweight/error.h"
#include "halfweight/options.h"

namespace halfweight {

struct QuantizeOptions {
  /// `kInt4`, with a scale for each group, or `kFp8`, with a scale for each row.
  Values values = Values::kInt4;
  /// For `kInt4`, how many consecutive weights of a row form a group: 128, 64 or 32. With 0, it is the largest of
  /// those that divides the width of every matrix.
  int group_size = 0;
  CalibrationOptions calibration;
  /// If not empty, the folder whose tokenizer and chat templates the output gets in place of the model's.
  std::filesystem::path tokenizer;
};

struct QuantizeReport : CompressionReport {
  Values values = Values::kInt4;
  /// 0 for `Values::kFp8`.
  int group_size = 0;
};

/// Quantizes the checkpoint in the folder `model` by GPTQ, and writes it in the format of compressed-tensors to the new
/// folder `output`, which appears whole or not at all. Zeros stay zeros. The embedding and the head are unchanged.
/// `compare`, in eval.h, measures what it cost.
QuantizeReport quantize(const std::filesystem::path& model, const std::filesystem::path& output,
                        const QuantizeOptions& options = {}, const Progress& progress = {});

}  // namespace halfweight
