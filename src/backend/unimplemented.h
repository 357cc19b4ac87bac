#pragma once

#include <string_view>

#include "halfweight/options.h"
#include "model/plan.h"

namespace halfweight {

/// Names something in the plan that the device's back end cannot run, or returns nothing if it can run all of it.
std::string_view unimplemented(Device device, const Plan& plan);
void refuse_unimplemented(Device device, const Plan& plan);

}  // namespace halfweight
