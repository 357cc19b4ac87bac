#pragma once

#include "halfweight/prune.h"
#include "model/model.h"

namespace halfweight {

/// The windows that the model writes: `samples` and `window` as given, or else to suit `device`, which is resolved.
CalibrationSize written_calibration_size(const Model& model, Device device, const PruneOptions& options);

/// Enough to tell a hurt model from a sound one, at a fraction of calibration's time. `device` is resolved.
HeldOutSize held_out_size(const Model& model, Device device);

}  // namespace halfweight
