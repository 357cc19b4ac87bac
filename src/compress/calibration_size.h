#pragma once

#include "halfweight/compression.h"
#include "model/model.h"

namespace halfweight {

/// The size of a calibration that the model writes: as the options say, or else to suit `device`, which is not `kAuto`.
CalibrationSize written_calibration_size(const Model& model, Device device, const CalibrationOptions& options);

/// Enough held-out text to tell a hurt model from a sound one in little time. `device` is not `kAuto`.
HeldOutSize held_out_size(const Model& model, Device device);

}  // namespace halfweight
