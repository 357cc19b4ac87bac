// The time line of a profiled step, as both back ends note it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace halfweight {

/// The embedding counts as a norm, and an activation as part of its product.
enum class Phase : std::uint8_t { kNorm, kProduct, kAttention, kSampling, kEnd };

/// A phase lasts from its mark to the next. A step's last mark is a `kEnd`.
struct PhaseMark {
  Phase phase = Phase::kEnd;
  /// Of the plan. Sampling and the end belong to the last one.
  std::size_t operation = 0;
  /// From any origin. Marks that different blocks of a kernel note can be slightly out of order.
  std::int64_t nanoseconds = 0;
};

}  // namespace halfweight
