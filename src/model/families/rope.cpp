// RoPE scaling divides the low frequencies by a `factor` and keeps the high ones. The types differ in how they blend
// between the two: `linear` divides every frequency, `llama3` blends by the number of turns that a channel makes in
// the original context, and `yarn` (Peng et al., arXiv 2309.00071) blends by the channel's index.
//
// Two types depend on the length of the context. Beyond the original length, `dynamic` raises the base, and `longrope`
// (Ding et al., arXiv 2402.13753) divides the frequencies by another list of factors. transformers changes them while a
// sequence grows, which would outdate cached keys. Here they are chosen once, for the longest context of the engine.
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
    "long_factor",
    "low_freq_factor",
    "max_position_embeddings",
    "mscale",
    "mscale_all_dim",
    "original_max_position_embeddings",
    "partial_rotary_factor",
    "rope_theta",
    "rope_type",
    "short_factor",
    "truncate",
    "type",
});

// 0 up to `low`, 1 from `high` on, and a line between.
double ramp(double value, double low, double high) { return std::clamp((value - low) / (high - low), 0.0, 1.0); }

float stretched(float frequency, double factor, double share) {
  return static_cast<float>(std::lerp(double{frequency}, frequency / factor, share));
}

// YaRN sharpens attention as the context grows.
double yarn_scale(const JsonObject& scaling, double factor) {
  const auto growth = [&](double weight) { return 1 + (0.1 * weight * std::log(std::max(factor, 1.0))); };
  const double weight = scaling.find<double>("mscale").value_or(0);
  const double divisor_weight = scaling.find<double>("mscale_all_dim").value_or(0);
  const bool weighted = weight != 0 && divisor_weight != 0;
  return scaling.positive("attention_factor", weighted ? growth(weight) / growth(divisor_weight) : growth(1));
}

// Angles are computed in float32, and one that overflows at any position makes the logits NaN.
bool stays_finite(const Rope& rope, int positions) {
  const auto is_finite = [&](float frequency) { return std::isfinite(frequency * static_cast<float>(positions)); };
  return std::isnormal(rope.scale) && std::ranges::all_of(rope.frequencies, is_finite);
}

// Reads one RoPE. `parameters` is where transformers 5 saves all its settings, and `scaling` is that or the older
// section for the scaling alone.
class RopeReader {
 public:
  RopeReader(const JsonObject& config, const JsonObject& parameters, const JsonObject& scaling, Decoder& decoder)
      : config_(config), parameters_(parameters), scaling_(scaling), decoder_(decoder) {}

  // `base_key` is the config's own key for the base, and `section` its key for `scaling`.
  Rope read(const std::string& base_key, const std::string& section) && {
    channels_ = read_channels();
    const JsonObject& holder = holder_of("rope_theta", base_key);
    const std::string key = &holder == &config_ ? base_key : "rope_theta";
    base_ = holder.positive(key, kDefaultRopeBase);
    rope_.frequencies = rope_frequencies(base_, channels_);
    check_rotations(holder, key);
    scale();
    for (const std::string& each : scaling_.keys()) {
      const bool is_known =
          std::ranges::count(kKnownKeys, each) > 0 || (each == "llama_4_scaling_beta" && config_.has_default(each));
      if (scaling_.is_set(each) && !is_known) scaling_.refuse(each, kNotImplemented);
    }
    check_rotations(config_, section);
    return std::move(rope_);
  }

 private:
  // Which of the three objects decides a setting. If none has it, the config has the family's default.
  [[nodiscard]] const JsonObject& holder_of(const std::string& key, const std::string& config_key) const {
    if (scaling_.is_set(key)) return scaling_;
    const bool in_config = config_.contains(config_key) && config_.is_set(config_key);
    return !in_config && parameters_.is_set(key) ? parameters_ : config_;
  }

  [[nodiscard]] int read_channels() const {
    const std::string key = "partial_rotary_factor";
    const JsonObject& holder = holder_of(key, key);
    const double share = holder.positive(key, 1);
    if (share != 1 && !config_.has_default(key)) holder.refuse(key, kNotImplemented);
    const int channels = static_cast<int>(decoder_.head_dim * std::min(share, 2.0));
    if (channels < 2 || channels > decoder_.head_dim || channels % 2 != 0) {
      holder.refuse(key,
                    text("which does not give pairs of a head's ", decoder_.head_dim, " channels; correct the file"));
    }
    return channels;
  }

  void check_rotations(const JsonObject& holder, const std::string& key) const {
    const std::optional<LongContext>& longer = decoder_.long_context;
    if (!stays_finite(rope_, decoder_.max_positions) ||
        (longer && !stays_finite(longer->rope(longer->max_positions), longer->max_positions))) {
      holder.refuse(key, "which gives rotations that are not finite; correct the file");
    }
  }

  [[nodiscard]] int original_context() const {
    const std::string key = "original_max_position_embeddings";
    return config_.integer(key, 1, kMaxPositions, scaling_.integer(key, 1, kMaxPositions, decoder_.max_positions));
  }

  [[nodiscard]] int extended(double positions) const {
    return static_cast<int>(std::clamp<double>(positions, decoder_.max_positions, kMaxPositions));
  }

  void scale() {
    const std::string type_key = scaling_.is_set("rope_type") ? "rope_type" : "type";
    const std::string type = scaling_.find<std::string>(type_key).value_or("default");
    // The first releases of Phi-3 have the other two names for LongRoPE.
    if (type == "longrope" || type == "su" || (type == "yarn" && scaling_.is_set("long_factor"))) {
      scale_longrope();
    } else if (type == "linear") {
      scale_linear();
    } else if (type == "llama3") {
      scale_llama3();
    } else if (type == "yarn") {
      scale_yarn();
    } else if (type == "dynamic") {
      scale_dynamic();
    } else if (type != "default") {
      scaling_.refuse(
          type_key, "which halfweight does not implement; it has default, linear, llama3, yarn, dynamic and longrope");
    }
  }

  void scale_linear() {
    const double factor = scaling_.positive("factor");
    for (float& frequency : rope_.frequencies) frequency = stretched(frequency, factor, 1);
    decoder_.max_positions = extended(decoder_.max_positions * factor);
  }

  void scale_llama3() {
    const int context = original_context();
    const double factor = scaling_.positive("factor");
    const double few_turns = scaling_.positive("low_freq_factor");
    const double many_turns = scaling_.positive("high_freq_factor");
    if (many_turns < few_turns) scaling_.refuse("high_freq_factor", "which is below low_freq_factor; correct the file");
    for (float& frequency : rope_.frequencies) {
      const double turns = context * double{frequency} / kTurn;
      frequency = stretched(frequency, factor, 1 - ramp(turns, few_turns, many_turns));
    }
  }

  void scale_yarn() {
    const int context = original_context();
    const double factor = scaling_.positive("factor", static_cast<double>(decoder_.max_positions) / context);
    const auto channel_making = [&](double turns) {
      return 0.5 * channels_ * std::log(context / (turns * kTurn)) / std::log(base_);
    };
    double low = std::max(channel_making(scaling_.positive("beta_fast", 32)), 0.0);
    double high = std::min(channel_making(scaling_.positive("beta_slow", 1)), channels_ - 1.0);
    if (scaling_.find<bool>("truncate").value_or(true)) {
      low = std::floor(low);
      high = std::ceil(high);
    }
    if (high == low) high += 0.001;
    for (int i = 0; float& frequency : rope_.frequencies)
      frequency = stretched(frequency, factor, ramp(i++, low, high));
    rope_.scale = static_cast<float>(yarn_scale(scaling_, factor));
    decoder_.max_positions = extended(context * factor);

    // DeepSeek's Qwen3 distillation has this key from YaRN's own code, where it multiplies the scale.
    if (const double extra = scaling_.positive("attn_factor", 1); extra != 1 && !scaling_.is_set("attention_factor")) {
      decoder_.notices.push_back(
          text("attn_factor in config.json is not applied, as in transformers; to apply it, put ",
               "\"attention_factor\": ", rope_.scale * extra, " beside it"));
    }
  }

  void scale_dynamic() {
    const double factor = scaling_.positive("factor");
    const int original = decoder_.max_positions;
    if (extended(original * factor) == original) return;
    decoder_.long_context = {
        extended(original * factor), [=, base = base_, channels = channels_](int length) {
          const double growth = (factor * length / original) - (factor - 1);
          return Rope{rope_frequencies(base * std::pow(growth, channels / (channels - 2.0)), channels)};
        }};
  }

  [[nodiscard]] Rope divided_by(const std::string& key) const {
    const auto factors = scaling_.get<std::vector<double>>(key);
    if (factors.size() != rope_.frequencies.size() || std::ranges::min(factors) <= 0) {
      scaling_.refuse(key, text("but it must be ", rope_.frequencies.size(), " numbers above zero; correct the file"));
    }
    Rope rope = rope_;
    for (auto factor = factors.begin(); float& frequency : rope.frequencies)
      frequency = stretched(frequency, *factor++, 1);
    return rope;
  }

  void scale_longrope() {
    const int original = original_context();
    const double factor = scaling_.positive("factor", static_cast<double>(decoder_.max_positions) / original);
    const double sharpening = factor <= 1 || original == 1 ? 1 : std::sqrt(1 + (std::log(factor) / std::log(original)));
    rope_.scale = static_cast<float>(scaling_.positive("attention_factor", sharpening));
    const Rope longer = divided_by("long_factor");
    rope_ = divided_by("short_factor");
    if (decoder_.max_positions <= original) return;
    decoder_.long_context = {decoder_.max_positions, [longer](int /*length*/) { return Rope(longer); }};
    decoder_.max_positions = original;
  }

  const JsonObject& config_;
  const JsonObject& parameters_;
  const JsonObject& scaling_;
  Decoder& decoder_;
  int channels_ = 0;
  double base_ = 0;
  Rope rope_;
};

// `rope_scaling` wins, as in transformers: model cards tell users to add it to a config that has `rope_parameters`.
std::string scaling_section(const JsonObject& config) {
  return config.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters";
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

JsonObject rope_scaling(const JsonObject& config) { return config.object(scaling_section(config)); }

void read_rope(const JsonObject& config, Decoder& decoder) {
  decoder.ropes = {RopeReader(config, config.object("rope_parameters"), rope_scaling(config), decoder)
                       .read("rope_theta", scaling_section(config))};
}

void read_rope_of_each_layer_type(const JsonObject& config, const std::string& base_key, Decoder& decoder) {
  const JsonObject parameters = config.object("rope_parameters");
  for (const std::string& key : parameters.keys()) {
    if (key != "full_attention" && key != "sliding_attention") {
      parameters.refuse(key, R"(but it belongs under "full_attention" or "sliding_attention"; correct the file)");
    }
  }
  const int max_positions = decoder.max_positions;
  const JsonObject full = parameters.object("full_attention");
  const JsonObject sliding = parameters.object("sliding_attention");
  const JsonObject scaling = config.is_set("rope_scaling") ? config.object("rope_scaling") : full;
  decoder.ropes = {RopeReader(config, full, scaling, decoder).read("rope_theta", scaling_section(config)),
                   RopeReader(config, sliding, sliding, decoder).read(base_key, "rope_parameters")};
  if (decoder.long_context) config.refuse(scaling_section(config), kNotImplemented);
  decoder.max_positions = max_positions;
}

}  // namespace halfweight
