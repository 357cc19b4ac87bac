// Linux's control groups, by which containers limit a process's memory and CPU time.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

namespace halfweight {

struct ControlGroup {
  std::filesystem::path folder;
  /// The version of control groups, 1 or 2. The two name their files differently.
  int version = 2;
};

/// Returns the groups whose limits apply to this process: its own for `controller`, and their ancestors. In a
/// container, the topmost folder may be the only one that exists. `root` is the root of the file system.
std::vector<ControlGroup> control_groups(std::string_view controller, const std::filesystem::path& root);

/// Reads the number after `key` at the start of a line. An empty key takes the first line that starts with a number.
std::optional<std::int64_t> read_number(const std::filesystem::path& file, std::string_view key = "");

/// Returns the tightest CPU quota as a number of processors, rounded up, or nothing if there is no quota.
std::optional<int> processors_in_quota(const std::filesystem::path& root = "/");

}  // namespace halfweight
