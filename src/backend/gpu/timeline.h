// When each phase of a step began, by the GPU's clock.
#pragma once

#include <cstdint>
#include <vector>

#include "backend/gpu/runtime/cuda.h"

namespace halfweight::gpu {

enum class Phase : std::uint8_t { kNorm, kProduct, kAttention, kSampling, kEnd };

class Timeline {
 public:
  struct Mark {
    Phase phase = Phase::kEnd;
    /// Of the plan.
    std::size_t operation = 0;
  };

  /// An operation has up to three phases.
  explicit Timeline(std::size_t operations) : stamps_((3 * operations) + 2) {}

  /// Returns where a kernel notes the time at which the phase's inputs are there.
  std::uint64_t* begin(Phase phase, std::size_t operation) {
    marks_.push_back({.phase = phase, .operation = operation});
    return stamps_.data() + marks_.size() - 1;
  }

  [[nodiscard]] const std::vector<Mark>& marks() const { return marks_; }
  /// Waits for the stream, and returns each mark's time in nanoseconds.
  [[nodiscard]] std::vector<std::uint64_t> read(cudaStream_t stream) const {
    return download(stamps_.data(), marks_.size(), stream);
  }

 private:
  DeviceBuffer<std::uint64_t> stamps_;
  std::vector<Mark> marks_;
};

}  // namespace halfweight::gpu
