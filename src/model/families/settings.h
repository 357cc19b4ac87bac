// The settings that several families spell alike.
#pragma once

#include <optional>
#include <string_view>

#include "checkpoint/json.h"
#include "model/decoder.h"

namespace halfweight {

inline constexpr int kMaxPositions = 1 << 24;
/// For `JsonObject::refuse`.
inline constexpr std::string_view kNotImplemented = "which halfweight does not implement; use a model without it";

/// What transformers assumes for a family where a key is absent. Unset: it follows from the other sizes.
struct FamilyDefaults {
  int max_positions = 0;
  std::optional<int> kv_heads;
  std::optional<int> head_dim;
};

/// Sizes, norms, RoPE and the tied head; no biases and no windows.
Decoder read_common_settings(const JsonObject& config, const FamilyDefaults& defaults);

/// `sliding_window`, or 0 for none.
int read_window(const JsonObject& config);

/// Gives `window` to the blocks that `layer_types` marks, or without that key, to those from `first_sliding` on.
void assign_windows(const JsonObject& config, int window, int first_sliding, Decoder& decoder);

/// Qwen's rule: `sliding_window` counts only with `use_sliding_window`, and from `max_window_layers` on.
void assign_qwen_windows(const JsonObject& config, Decoder& decoder);

}  // namespace halfweight
