#pragma once

#include <cstdint>
#include <cstdlib>
#include <iomanip>
#include <sstream>
#include <string>

namespace halfweight {

/// Joins printable values, for messages: `throw Error(text("layer ", 3, " is missing"))`.
template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

/// A size in decimal units, such as "8.1 GB" or "270.0 MB".
inline std::string size_text(std::int64_t bytes) {
  const bool large = bytes >= 1'000'000'000;
  return text(std::fixed, std::setprecision(1), static_cast<double>(bytes) / (large ? 1e9 : 1e6),
              large ? " GB" : " MB");
}

/// The value of an environment variable, or an empty string if it is not set.
inline std::string environment(const char* name) {
  const char* const value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace halfweight
