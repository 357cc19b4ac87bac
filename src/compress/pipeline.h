// The course that pruning and quantizing share: calibrate, change the blocks in order, and write the new checkpoint.
#pragma once

#include <filesystem>
#include <functional>
#include <string_view>

#include "checkpoint/checkpoint_writer.h"
#include "compress/methods.h"
#include "halfweight/compression.h"
#include "model/expert_layouts.h"

namespace halfweight {

struct Pipeline {
  /// What progress reports call the work on the blocks.
  std::string_view stage;
  Method method;
  bool needs_calibration = true;
  /// As for a `Calibration`.
  bool follows_source = false;
  /// These two are as for a `CheckpointWriter`.
  std::filesystem::path tokenizer;
  Packing packing;
  /// The tensors that `packing` gives other names or shapes, apart from the blocks' compressible matrices.
  std::span<const MovedPart> moves;
  /// Writes the matrices of a block that `method` has changed.
  std::function<void(BlockWeights&, CheckpointWriter&)> write;
};

/// Each block is calibrated on the output of the changed blocks before it.
CompressionReport run_pipeline(const Pipeline& pipeline, const CheckpointModel& source,
                               const std::filesystem::path& output, const CalibrationOptions& options,
                               const Progress& progress);

}  // namespace halfweight
