// What a back end offers if it can run the model for a token before the mask for that token's draw is known.
#pragma once

#include <cstdint>
#include <span>

#include "base/interface.h"
#include "sampling/sample.h"

namespace halfweight {

/// A `Backend` with a `pipeline_depth` of 2 may implement this too. A step's sample may then have `kDrawnLate` for its
/// slot. Its logits are computed, but nothing is drawn, and its result means nothing unless `draw_late` gives it one.
class LateDrawing : public Interface {
 public:
  static constexpr int kDrawnLate = -1;

  /// Draws from the logits of the newest step, before that is collected. `samples` has an entry for each of the step's
  /// samples, and those with a negative slot are skipped. They differ from the step's only in their slots and in what
  /// may be drawn. Their masks are in `masks`.
  virtual void draw_late(std::span<const SampleRequest> samples, std::span<const std::uint32_t> masks) = 0;
  /// Whether the device is still at work on the steps that were submitted. It does not wait.
  [[nodiscard]] virtual bool is_working() const = 0;
};

}  // namespace halfweight
