#pragma once

#include <string>
#include <vector>

#include "checkpoint/json.h"
#include "model/decoder.h"

namespace halfweight {

inline constexpr double kDefaultRopeBase = 10000;

/// Returns the unscaled RoPE frequency of each pair of `channels`.
std::vector<float> rope_frequencies(double base, int channels);

/// The section of the config that says how RoPE is scaled. It is empty if there is none.
JsonObject rope_scaling(const JsonObject& config);

/// Sets the decoder's RoPE from any of its spellings, and extends `max_positions`, or sets `long_context`, where the
/// scaling does. The decoder's `head_dim` and `max_positions` must already be set.
void read_rope(const JsonObject& config, Decoder& decoder);

/// Gives the decoder two RoPEs: one for layers with full attention, and then one for layers with a sliding window.
/// Older configs describe the first as the model's only RoPE, and give just the base of the second, as `base_key`.
/// Their `max_position_embeddings` allows for any scaling, so it is not extended.
void read_rope_of_each_layer_type(const JsonObject& config, const std::string& base_key, Decoder& decoder);

}  // namespace halfweight
