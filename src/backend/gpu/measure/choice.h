// Chooses a setting from its times.
#pragma once

#include <functional>
#include <span>

#include "halfweight/tune.h"

namespace halfweight::gpu {

/// Another candidate replaces the built-in one only if its losses, summed over the cases, are smaller by this much,
/// and its worst is no larger.
inline constexpr double kNoise = 0.03;

/// `time(value, i)` is how long case i takes with that value of the setting; it is asked once for each. A loss is the
/// share by which a time exceeds the case's best. The result's subject and setting are left to the caller.
TuneReport::Choice choose(int built_in, std::span<const int> candidates, int cases,
                          const std::function<double(int, int)>& time);

}  // namespace halfweight::gpu
