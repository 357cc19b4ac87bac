#pragma once

#include "backend/gpu/runtime/context.h"

namespace halfweight::gpu {

/// The nominal speed of a GPU's memory. Asking for it is slow, so take it from `Context::shared`.
struct MemorySpeed {
  explicit MemorySpeed(const Context& context) {
    const auto attribute = [&](cudaDeviceAttr which) {
      int value = 0;
      check(cudaDeviceGetAttribute(&value, which, context.ordinal()), "reading its properties");
      return value;
    };
    // The clock is in kilohertz, and has two transfers a cycle.
    bytes_per_second = 2e3 * attribute(cudaDevAttrMemoryClockRate) * attribute(cudaDevAttrGlobalMemoryBusWidth) / 8;
  }

  double bytes_per_second = 0;
};

}  // namespace halfweight::gpu
