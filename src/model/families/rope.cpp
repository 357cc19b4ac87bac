// RoPE scaling divides the low frequencies by a `factor` and keeps the high ones. The types differ in how they blend
// between the two: `linear` divides every frequency, `llama3` blends by the number of turns that a channel makes in
// the original context, and `yarn` (Peng et al., arXiv 2309.00071) blends by the channel's index.
#include "model/families/rope.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "base/text.h"
#include "model/families/settings.h"

namespace halfweight {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

constexpr auto kKnownKeys = std::to_array<std::string_view>({
    "attention_factor",
    "attn_factor",
    "beta_fast",
    "beta_slow",
    "factor",
    "finetuned",
    "high_freq_factor",
    "low_freq_factor",
    "mscale",
    "mscale_all_dim",
    "original_max_position_embeddings",
    "partial_rotary_factor",
    "rope_theta",
    "rope_type",
    "truncate",
    "type",
});

// 0 up to `low`, 1 from `high` on, and a line between.
double ramp(double value, double low, double high) { return std::clamp((value - low) / (high - low), 0.0, 1.0); }

float stretched(float frequency, double factor, double share) {
  return static_cast<float>(std::lerp(double{frequency}, frequency / factor, share));
}

int original_context(const JsonObject& config, const JsonObject& scaling, const Decoder& decoder) {
  const std::string key = "original_max_position_embeddings";
  return config.integer(key, 1, kMaxPositions, scaling.integer(key, 1, kMaxPositions, decoder.max_positions));
}

void extend_context(double positions, Decoder& decoder) {
  decoder.max_positions = static_cast<int>(std::clamp<double>(positions, decoder.max_positions, kMaxPositions));
}

void scale_linear(const JsonObject& scaling, Decoder& decoder) {
  const double factor = scaling.positive("factor");
  for (float& frequency : decoder.rope.frequencies) frequency = stretched(frequency, factor, 1);
  extend_context(decoder.max_positions * factor, decoder);
}

void scale_llama3(const JsonObject& scaling, int context, Decoder& decoder) {
  const double factor = scaling.positive("factor");
  const double few_turns = scaling.positive("low_freq_factor");
  const double many_turns = scaling.positive("high_freq_factor");
  if (many_turns < few_turns) scaling.refuse("high_freq_factor", "which is below low_freq_factor; correct the file");
  for (float& frequency : decoder.rope.frequencies) {
    const double turns = context * double{frequency} / kTurn;
    frequency = stretched(frequency, factor, 1 - ramp(turns, few_turns, many_turns));
  }
}

// YaRN sharpens attention as the context grows.
double yarn_scale(const JsonObject& scaling, double factor) {
  const auto growth = [&](double weight) { return 1 + (0.1 * weight * std::log(std::max(factor, 1.0))); };
  const double weight = scaling.find<double>("mscale").value_or(0);
  const double divisor_weight = scaling.find<double>("mscale_all_dim").value_or(0);
  const bool weighted = weight != 0 && divisor_weight != 0;
  return scaling.positive("attention_factor", weighted ? growth(weight) / growth(divisor_weight) : growth(1));
}

void scale_yarn(const JsonObject& scaling, double base, int context, Decoder& decoder) {
  const double factor = scaling.positive("factor", static_cast<double>(decoder.max_positions) / context);
  const auto channel_making = [&](double turns) {
    return 0.5 * decoder.head_dim * std::log(context / (turns * kTurn)) / std::log(base);
  };
  double low = std::max(channel_making(scaling.positive("beta_fast", 32)), 0.0);
  double high = std::min(channel_making(scaling.positive("beta_slow", 1)), decoder.head_dim - 1.0);
  if (scaling.find<bool>("truncate").value_or(true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  if (high == low) high += 0.001;
  std::vector<float>& frequencies = decoder.rope.frequencies;
  for (int i = 0; i < std::ssize(frequencies); ++i)
    frequencies[i] = stretched(frequencies[i], factor, ramp(i, low, high));
  decoder.rope.scale = static_cast<float>(yarn_scale(scaling, factor));
  extend_context(context * factor, decoder);

  // DeepSeek's Qwen3 distillation has this key from YaRN's own code, where it multiplies the scale.
  if (const double extra = scaling.positive("attn_factor", 1); extra != 1 && !scaling.is_set("attention_factor")) {
    decoder.notices.push_back(text("attn_factor in config.json is not applied, as in transformers; to apply it, put ",
                                   "\"attention_factor\": ", decoder.rope.scale * extra, " beside it"));
  }
}

// Angles are computed in float32, and one that overflows at any position makes the logits NaN.
void check_rotations(const JsonObject& holder, const std::string& key, const Decoder& decoder) {
  const auto stays_finite = [&](float frequency) {
    return std::isfinite(frequency * static_cast<float>(decoder.max_positions));
  };
  if (!std::isfinite(decoder.rope.scale) || !std::ranges::all_of(decoder.rope.frequencies, stays_finite)) {
    holder.refuse(key, "which gives rotations that are not finite; correct the file");
  }
}

}  // namespace

std::vector<float> rope_frequencies(double base, int channels) {
  std::vector<float> frequencies;
  // The frequencies are computed in float32, as they were when the models were trained.
  for (int channel = 0; channel < channels; channel += 2) {
    const float exponent = static_cast<float>(channel) / static_cast<float>(channels);
    frequencies.push_back(1 / std::pow(static_cast<float>(base), exponent));
  }
  return frequencies;
}

void read_rope(const JsonObject& config, Decoder& decoder) {
  // `rope_scaling` wins, as in transformers: model cards tell users to add it to a config that has `rope_parameters`.
  const JsonObject parameters = config.object("rope_parameters");
  const std::string section = config.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters";
  const JsonObject scaling = config.object(section);
  const std::string type_key = scaling.is_set("rope_type") ? "rope_type" : "type";
  const std::string type = scaling.find<std::string>(type_key).value_or("default");

  const double base = scaling.positive(
      "rope_theta", config.positive("rope_theta", parameters.positive("rope_theta", kDefaultRopeBase)));
  decoder.rope.frequencies = rope_frequencies(base, decoder.head_dim);
  const JsonObject& outer = config.is_set("rope_theta") ? config : parameters;
  check_rotations(scaling.is_set("rope_theta") ? scaling : outer, "rope_theta", decoder);

  if (type == "linear") {
    scale_linear(scaling, decoder);
  } else if (type == "llama3") {
    scale_llama3(scaling, original_context(config, scaling, decoder), decoder);
  } else if (type == "yarn") {
    scale_yarn(scaling, base, original_context(config, scaling, decoder), decoder);
  } else if (type != "default") {
    scaling.refuse(type_key, "which halfweight does not implement; it has default, linear, llama3 and yarn");
  }

  for (const std::string& key : scaling.keys()) {
    if (scaling.is_set(key) && std::ranges::count(kKnownKeys, key) == 0) scaling.refuse(key, kNotImplemented);
  }
  for (const JsonObject& holder : {config, scaling}) {
    if (holder.positive("partial_rotary_factor", 1) != 1) holder.refuse("partial_rotary_factor", kNotImplemented);
  }
  check_rotations(config, section, decoder);
}

}  // namespace halfweight
