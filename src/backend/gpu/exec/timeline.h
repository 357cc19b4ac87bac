// When each phase of a step began, by the GPU's clock.
#pragma once

#include <cstdint>
#include <vector>

#include "backend/gpu/runtime/context.h"
#include "backend/profiling.h"

namespace halfweight::gpu {

class Timeline {
 public:
  /// Each of the plan's matrices has up to three phases.
  explicit Timeline(std::size_t matrices) : stamps_((3 * matrices) + 2) {}

  /// Forgets the marks, so that the timeline can serve another step.
  void clear() { marks_.clear(); }

  /// Returns where a kernel notes the time at which the phase's inputs are there.
  std::uint64_t* begin(Phase phase, MatrixId matrix) {
    marks_.push_back({.phase = phase, .matrix = matrix});
    return stamps_.data() + marks_.size() - 1;
  }

  /// Downloads the times on `stream`, and waits for them. The step must have ended.
  [[nodiscard]] std::vector<PhaseMark> read(Stream stream) const {
    const std::vector<std::uint64_t> stamps = download(stamps_.data(), marks_.size(), stream);
    std::vector<PhaseMark> marks = marks_;
    for (std::size_t i = 0; i < marks.size(); ++i) marks[i].nanoseconds = static_cast<std::int64_t>(stamps[i]);
    return marks;
  }

 private:
  DeviceBuffer<std::uint64_t> stamps_;
  std::vector<PhaseMark> marks_;
};

}  // namespace halfweight::gpu
