// The settings that several families spell alike.
#pragma once

#include <functional>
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
inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxChosenExperts = 32;

/// The end of the message that `JsonObject::refuse` gives for an unsupported setting.
inline constexpr std::string_view kNotImplemented = "which halfweight does not implement; use a model without it";

/// Refuses a config that sets the flag `key` to anything but `value`.
void require_flag(const JsonObject& config, const std::string& key, bool value);

/// Refuses a count of KV heads or a head size that cannot run. The message names the config key that gave it.
void check_heads(const JsonObject& config, const std::string& kv_heads_key, const std::string& head_dim_key,
                 const Decoder& decoder);

/// Reads the sizes, norms, activation and head tying as Llama spells them. The caller adds RoPE, biases and sliding
/// windows. `config` has the family's defaults, which are those of transformers. A setting that only some families have
/// is refused unless it has a default, if only null.
Decoder read_common_settings(const JsonObject& config, Activation activation = Activation::kSwiGlu);

/// Reads `attention_bias`, which stands for all four of attention's matrices.
void read_attention_bias(const JsonObject& config, Decoder& decoder);

/// Gives every layer experts. The arguments are the keys of their number and their width.
void read_mixture(const JsonObject& config, const std::string& experts_key, const std::string& ffn_key,
                  Decoder& decoder);
/// The two ways in which transformers saves experts whose family has no names of its own.
std::vector<ExpertNames> usual_expert_names();

/// `sliding_window`, or 0 for none.
int read_window(const JsonObject& config);

/// Which layers have a sliding window: those that `layer_types` marks, or without that key, those that `slides` picks.
std::vector<bool> sliding_layers(const JsonObject& config, const Decoder& decoder,
                                 const std::function<bool(int layer)>& slides);
/// Gives `window` to the `sliding_layers`, which without `slides` are all.
void assign_windows(
    const JsonObject& config, int window, Decoder& decoder,
    const std::function<bool(int layer)>& slides = [](int) { return true; });

/// For a family without sliding windows. Engines disagree on whether a `sliding_window` then applies, so one that would
/// change results is refused.
void refuse_window(const JsonObject& config, Decoder& decoder);

/// Qwen's rule: `sliding_window` counts only with `use_sliding_window`, and from `max_window_layers` on.
void assign_qwen_windows(const JsonObject& config, Decoder& decoder);

}  // namespace halfweight
