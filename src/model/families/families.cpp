#include "model/families/families.h"

#include <algorithm>
#include <array>

#include "base/text.h"

namespace halfweight {
namespace {

struct Family {
  std::string_view model_type;
  Decoder (*describe)(const JsonObject& config);
};

constexpr auto kFamilies = std::to_array<Family>({
    {"llama", describe_llama},
    {"mistral", describe_mistral},
    {"qwen2", describe_qwen2},
    {"qwen3", describe_qwen3},
    {"opt", describe_opt},
    {"chatglm", describe_chatglm},
});

bool generates_text(const std::string& name) {
  return name.ends_with("CausalLM") || name == "ChatGLMModel" || name == "ChatGLMForConditionalGeneration";
}

}  // namespace

Decoder describe_decoder(const JsonObject& config) {
  const std::string model_type = config.find<std::string>("model_type").value_or("");
  const auto* family = std::ranges::find(kFamilies, model_type, &Family::model_type);
  if (family == kFamilies.end()) {
    std::string known;
    for (const Family& each : kFamilies) known += text(known.empty() ? "" : ", ", each.model_type);
    config.refuse("model_type", text("so halfweight does not know the architecture; use a model of type ", known));
  }
  const auto classes = config.find<std::vector<std::string>>("architectures").value_or(std::vector<std::string>{});
  if (!classes.empty() && std::ranges::none_of(classes, generates_text)) {
    config.refuse("architectures", "which does not generate text; use a causal language model");
  }
  Decoder decoder = family->describe(config);
  decoder.family = model_type;
  return decoder;
}

}  // namespace halfweight
