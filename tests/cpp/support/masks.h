// The kinds of mask that every weight layout must take.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

namespace halfweight::test {

/// The chance that the weight at a row and a column is kept.
using Density = std::function<double(std::int64_t row, std::int64_t column)>;

inline Density uniform(double density) {
  return [density](std::int64_t /*row*/, std::int64_t /*column*/) { return density; };
}

inline std::vector<std::pair<const char*, Density>> every_mask() {
  return {
      {"0%", uniform(1)},
      {"30%", uniform(0.7)},
      {"50%", uniform(0.5)},
      {"70%", uniform(0.3)},
      {"95%", uniform(0.05)},
      {"100%", uniform(0)},
      {"2:4", [](auto row, auto column) { return ((row + (column / 4) + column) % 4) < 2 ? 1.0 : 0.0; }},
      {"empty rows", [](auto row, auto /*column*/) { return row % 3 == 0 || row / 32 == 1 ? 0 : 0.5; }},
      {"dense tiles", [](auto row, auto column) { return ((row / 64) + (column / 128)) % 2 == 0 ? 1 : 0.1; }},
      {"uneven rows", [](auto row, auto /*column*/) { return static_cast<double>(row % 11) / 10; }},
      {"uneven columns", [](auto /*row*/, auto column) { return static_cast<double>(column % 11) / 10; }},
      {"full and empty groups", [](auto row, auto column) { return (row + (column / 4)) % 2 == 0 ? 1.0 : 0.0; }},
      {"nearly 2:4", [](auto /*row*/, auto column) { return column % 2 == 0 ? 0.99 : 0.01; }},
  };
}

}  // namespace halfweight::test
