#pragma once

#include <vector>

#include "checkpoint/json.h"
#include "model/decoder.h"

namespace halfweight {

inline constexpr double kDefaultRopeBase = 10000;

/// One for each pair of `channels`, before any scaling.
std::vector<float> rope_frequencies(double base, int channels);

/// Sets the decoder's RoPE from any of its spellings, and extends `max_positions` where the scaling does.
/// `head_dim` and `max_positions` are already set.
void read_rope(const JsonObject& config, Decoder& decoder);

}  // namespace halfweight
