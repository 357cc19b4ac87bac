// What pruning (prune.h) and quantizing (quantize.h) have in common.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "halfweight/options.h"
#include "halfweight/request.h"

namespace halfweight {

/// Calibration runs a text through the model, to measure the inputs of each matrix.
struct CalibrationOptions {
  /// Where calibration runs, and in which type. The output keeps the source's types.
  Device device = Device::kAuto;
  DType dtype = DType::kAuto;
  /// Windows of tokens, of any lengths within the model's context. With none, the model writes its own.
  std::vector<std::vector<Token>> windows;
  /// How many windows the model writes, and of how many tokens. 0 suits the device.
  int samples = 0;
  int window = 0;
  /// Seeds the text that the model writes.
  std::uint64_t seed = 0;
  /// If not 0, the number of ids that the tokenizer knows; the model writes no id past it.
  int token_count = 0;
  /// The tokens that start each text that the model writes. With none, the config's `bos_token_id`, if it has one.
  std::vector<Token> prompt_start;
  /// If set, it writes the windows in place of the library, which has no chat template and so writes only prose. It is
  /// called once the options and the output's place have been checked.
  std::function<std::vector<std::vector<Token>>(int samples, int window)> write;
};

struct HeldOutSize {
  int samples = 0;
  int window = 0;
};

struct CalibrationSize {
  int samples = 0;
  int window = 0;
  /// A text that fills no window may be one shorter window, down to this length.
  int least_window = 0;
  /// The size of `PruneOptions::held_out` that suits the device.
  HeldOutSize held_out;
};

/// How to cut a text into `CalibrationOptions::windows`: `samples` and `window` as given, or else to suit the device.
CalibrationSize calibration_size(const std::filesystem::path& model, const CalibrationOptions& options = {});

struct CompressionReport {
  /// Where calibration ran; the CPU if there was none.
  Device device = Device::kCpu;
  /// The checkpoint matrices that were changed, their weights, and how many of those are now zero. Each expert has
  /// three matrices, however the checkpoint stores them.
  int matrices = 0;
  std::int64_t weights = 0;
  std::int64_t zeros = 0;
  int calibration_windows = 0;
  std::int64_t calibration_tokens = 0;
  /// The experts of all layers that were calibrated; those of them that got fewer than 64 tokens, and so were changed
  /// mostly by what is known without those; and those of the latter that got no token.
  int calibrated_experts = 0;
  int seldom_reached_experts = 0;
  int unreached_experts = 0;
  /// The size of the output's weight files.
  std::int64_t bytes = 0;
  double seconds = 0;
  /// One line for each thing that the user should be told.
  std::vector<std::string> notices;
};

}  // namespace halfweight
