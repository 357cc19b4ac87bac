// The settings that several families spell alike.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/json.h"
#include "model/decoder.h"

namespace halfweight {

// These limits are several times the largest published models, and keep a stacked matrix's row count within an int.
inline constexpr int kMaxLayers = 1024;
inline constexpr int kMaxHeads = 1024;
inline constexpr int kMaxWidth = 1 << 18;
inline constexpr int kMaxVocabulary = 1 << 21;
inline constexpr int kMaxPositions = 1 << 24;

/// The end of the message that `JsonObject::refuse` gives for an unsupported setting.
inline constexpr std::string_view kNotImplemented = "which halfweight does not implement; use a model without it";

/// The values that transformers assumes for absent keys. An unset field is derived from the other sizes.
struct FamilyDefaults {
  int max_positions = 0;
  std::optional<int> kv_heads;
  std::optional<int> head_dim;
};

/// Refuses a config that sets the flag `key` to anything but `value`.
void require_flag(const JsonObject& config, const std::string& key, bool value);

/// Refuses a count of KV heads or a head size that cannot run. The message names the config key that gave it.
void check_heads(const JsonObject& config, const std::string& kv_heads_key, const std::string& head_dim_key,
                 const Decoder& decoder);

/// Reads the sizes, norms, RoPE and head tying as Llama spells them. The caller adds biases and sliding windows.
Decoder read_common_settings(const JsonObject& config, const FamilyDefaults& defaults);

/// `sliding_window`, or 0 for none.
int read_window(const JsonObject& config);

/// Gives `window` to the blocks that `layer_types` marks, or without that key, to those from `first_sliding` on.
void assign_windows(const JsonObject& config, int window, int first_sliding, Decoder& decoder);

/// Qwen's rule: `sliding_window` counts only with `use_sliding_window`, and from `max_window_layers` on.
void assign_qwen_windows(const JsonObject& config, Decoder& decoder);

}  // namespace halfweight
