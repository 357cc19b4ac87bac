#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "halfweight/compression.h"  // IWYU pragma: export
#include "halfweight/error.h"
#include "halfweight/eval.h"
#include "halfweight/options.h"
#include "halfweight/request.h"

namespace halfweight {

enum class PruneMethod : std::uint8_t {
  /// `kAdmm`, which loses the least quality.
  kAuto,
  /// In each row, drops the weights whose magnitude times the norm of their input channel is least.
  kWanda,
  /// In each matrix, drops the weights whose magnitude is least. It needs no calibration.
  kMagnitude,
  /// In each matrix, drops the weights whose share of their row and of their column, times the root of the norm of
  /// their input channel, is least.
  kRia,
  /// In each band of 128 columns, drops the weights whose loss the later ones can best make up for, and updates those.
  kSparseGpt,
  /// In each matrix, drops weights gradually, while it updates all the others to make up for them.
  kAdmm,
};

/// N:M sparsity: of every `group` consecutive weights in a row, the `kept` with the highest scores stay.
struct Pattern {
  int kept = 2;
  int group = 4;
};

struct PruneOptions {
  PruneMethod method = PruneMethod::kAuto;
  /// The share of each block matrix that becomes zero, from 0 to 1.
  double sparsity = 0.5;
  /// If set, it takes the place of `sparsity`.
  std::optional<Pattern> pattern;
  /// These two are as in `CalibrationOptions`.
  Device device = Device::kAuto;
  DType dtype = DType::kAuto;
  /// If not empty, the folder whose tokenizer and chat templates the output gets in place of the model's.
  std::filesystem::path tokenizer;
  /// As `CalibrationOptions::windows`.
  std::vector<std::vector<Token>> calibration;
  /// Windows that calibration does not see, for `measure_pruning`. With none, the model writes prose with a seed
  /// that is the same in every run.
  std::vector<std::vector<Token>> held_out;
  /// The rest are as in `CalibrationOptions`, where the last is called `write`.
  int samples = 0;
  int window = 0;
  std::uint64_t seed = 0;
  int token_count = 0;
  std::vector<Token> prompt_start;
  std::function<std::vector<std::vector<Token>>(int samples, int window)> write_calibration;

  [[nodiscard]] CalibrationOptions calibration_options() const;
};

struct PruneReport : CompressionReport {
  /// Never `kAuto`.
  PruneMethod method = PruneMethod::kAdmm;
};

/// What pruning cost, on text that calibration did not see.
struct PruneQuality {
  std::optional<double> perplexity_before;
  std::optional<double> perplexity_after;
  /// The tokens that were scored.
  std::int64_t held_out_tokens = 0;
  /// Whether the verdict is `Verdict::kBadlyHurt`, which is about a doubled perplexity.
  bool badly_hurt = false;
  /// The cause, if there are no figures.
  std::optional<std::string> not_measured;
  /// All figures: KL, top-1 agreement, the loaded sizes and the verdict.
  std::optional<Comparison> comparison;
};

/// How to cut a text into `PruneOptions::calibration`: `samples` and `window` as given, or else to suit the device.
CalibrationSize text_calibration_size(const std::filesystem::path& model, const PruneOptions& options = {});

/// Prunes the checkpoint in the folder `model` into the new folder `output`, which appears whole or not at all.
/// The embedding and the head stay dense, and only ADMM and SparseGPT change the weights that they keep.
PruneReport prune(const std::filesystem::path& model, const std::filesystem::path& output,
                  const PruneOptions& options = {}, const Progress& progress = {});

/// Compares a model's pruned `output` with it, on held-out text. Unlike `prune`, it loads each of them whole. An
/// `Error`, such as too little memory for that, is not thrown but given in `not_measured`.
PruneQuality measure_pruning(const std::filesystem::path& model, const std::filesystem::path& output,
                             const PruneOptions& options = {}, const Progress& progress = {});

}  // namespace halfweight
