#pragma once

#include "backend/gpu/exec/lower.h"
#include "backend/gpu/exec/step_layout.h"

namespace halfweight::gpu {

/// Room for the tables of one step, on the host and on the GPU.
class TableBuffer {
 public:
  explicit TableBuffer(const StepLayout& layout) : host_(layout.max_bytes()), device_(layout.max_bytes()) {}

  /// Writes the step's tables and queues their copy. The result has only the shape and the tables.
  [[nodiscard]] Pass upload(const StepLayout& layout, const Step& step, Stream stream) const {
    const auto [shape, bytes] = layout.write(step, host_.data());
    copy(device_.data(), host_.data(), bytes, stream);
    return {.shape = shape, .tables = layout.locate(shape, device_.data())};
  }

 private:
  PinnedBuffer<std::byte> host_;
  DeviceBuffer<std::byte> device_;
};

}  // namespace halfweight::gpu
