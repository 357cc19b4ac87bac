#pragma once

#include "checkpoint/json.h"
#include "model/decoder.h"

namespace halfweight {

/// Sets the decoder's RoPE from any of its spellings, and extends `max_positions` where the scaling does.
/// `head_dim` and `max_positions` are already set.
void read_rope(const JsonObject& config, Decoder& decoder);

}  // namespace halfweight
