// The cached results of tuning: a JSON file for each kind of GPU and version of halfweight. Nothing here needs a GPU.
#pragma once

#include <filesystem>
#include <string>

#include "backend/gpu/tuning/tuning.h"

namespace halfweight::gpu {

/// That is room for thousands of matrices.
inline constexpr std::uintmax_t kMaxTableBytes = 1'000'000;
inline constexpr int kMaxAttentionSplits = 4096;

/// The table lies under `XDG_CACHE_HOME`, or else `~/.cache`.
std::filesystem::path table_path(const DeviceInfo& device);

/// The result is empty if the table is missing, stale, damaged or too large, or if any value is out of range.
Tuning load_tuning(const DeviceInfo& device);

/// Adds the entries of `tuning` to the table, in place of any with the same keys. A reader sees the old table or the
/// new one, never a part.
void save_tuning(const DeviceInfo& device, Tuning tuning);

/// The names of the table's entries.
std::string label(const MatrixShape& matrix);
std::string label(const HeadShape& shape);

}  // namespace halfweight::gpu
