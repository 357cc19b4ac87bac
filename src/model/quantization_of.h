#pragma once

#include <optional>

#include "model/plan.h"

namespace halfweight {

/// The levels and groups in which a matrix runs: the checkpoint's own, or those to which it is rounded as it loads.
inline std::optional<Quantization> quantization_of(const PlannedMatrix& planned) {
  return planned.quantization ? planned.quantization : format::rounding_of(planned.storage.values(), planned.columns);
}

}  // namespace halfweight
