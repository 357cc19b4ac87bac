#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "halfweight/error.h"
#include "halfweight/options.h"

namespace halfweight {

struct PackOptions {
  /// Packs -0.0 as 0.0. Otherwise it is stored like any other weight, since the format has no other place for its sign.
  bool drop_negative_zeros = false;
};

struct PackReport {
  /// The tensors that were packed or unpacked, and their size in each form.
  int matrices = 0;
  std::int64_t dense_bytes = 0;
  std::int64_t packed_bytes = 0;
  /// The size of the output's weight files.
  std::int64_t bytes = 0;
  double seconds = 0;
  /// One line for each thing that the user should be told.
  std::vector<std::string> notices;
};

/// Copies the checkpoint in the folder `model` into the new folder `output`, which appears whole or not at all. Each
/// block matrix that gets smaller by it is stored in the `sparse-bitmask` format of compressed-tensors. Refuses a model
/// in which none does.
PackReport pack(const std::filesystem::path& model, const std::filesystem::path& output,
                const PackOptions& options = {}, const Progress& progress = {});

/// Reverses `pack`, bit for bit. It writes plain tensors from any form of checkpoint that halfweight reads.
PackReport unpack(const std::filesystem::path& model, const std::filesystem::path& output,
                  const Progress& progress = {});

}  // namespace halfweight
