#pragma once

#include <vector>

#include "checkpoint/json.h"
#include "model/decoder.h"

namespace halfweight {

inline constexpr double kDefaultRopeBase = 10000;

/// Returns the unscaled RoPE frequency of each pair of `channels`.
std::vector<float> rope_frequencies(double base, int channels);

/// Sets the decoder's RoPE from any of its spellings, and extends `max_positions` where the scaling does.
/// The decoder's `head_dim` and `max_positions` must already be set.
void read_rope(const JsonObject& config, Decoder& decoder);

}  // namespace halfweight
