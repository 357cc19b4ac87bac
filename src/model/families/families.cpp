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
    {"ministral", describe_mistral},
    {"ministral3", describe_ministral3},
    {"mixtral", describe_mixtral},
    {"qwen2", describe_qwen2},
    {"qwen3", describe_qwen3},
    {"qwen3_moe", describe_qwen3_moe},
    {"gemma2", describe_gemma2},
    {"gemma3_text", describe_gemma3},
    {"phi3", describe_phi3},
    {"granite", describe_granite},
    {"granitemoe", describe_granite_moe},
    {"olmo2", describe_olmo2},
    {"smollm3", describe_smollm3},
    {"gpt_oss", describe_gpt_oss},
    {"opt", describe_opt},
    {"chatglm", describe_chatglm},
});

// A model that also reads images. Its config has that of a text model inside it.
struct Multimodal {
  std::string_view model_type;
  /// The type of the text model, if its config names none.
  std::string_view text_type;
};

constexpr auto kMultimodal = std::to_array<Multimodal>({{"gemma3", "gemma3_text"}, {"mistral3", "mistral"}});

bool generates_text(const std::string& name) {
  return name.ends_with("CausalLM") || name.ends_with("ForConditionalGeneration") || name == "ChatGLMModel";
}

const Family& find_family(const JsonObject& config, std::string_view fallback) {
  const std::string model_type = config.find<std::string>("model_type").value_or(std::string(fallback));
  const auto* family = std::ranges::find(kFamilies, model_type, &Family::model_type);
  if (family != kFamilies.end()) return *family;
  std::string known;
  for (const Family& each : kFamilies) known += text(known.empty() ? "" : ", ", each.model_type);
  for (const Multimodal& each : kMultimodal) known += text(", ", each.model_type);
  config.refuse("model_type", text("so halfweight's engine does not know the architecture; if transformers has it, "
                                   "`halfweight distill` can prune or quantize the model, and halfweight.torch can run "
                                   "it with packed layers; the engine knows ",
                                   known));
}

Decoder describe_text_model(const JsonObject& config, const Multimodal& multimodal) {
  const JsonObject inner = config.object("text_config");
  Decoder decoder = find_family(inner, multimodal.text_type).describe(inner);
  decoder.tied_head |= config.find<bool>("tie_word_embeddings").value_or(true);
  decoder.names.other_prefixes = {{"language_model.model.", "language_model."}, {"model.language_model.", ""}};
  return decoder;
}

}  // namespace

Decoder describe_decoder(const JsonObject& config) {
  const std::string model_type = config.find<std::string>("model_type").value_or("");
  const auto* multimodal = std::ranges::find(kMultimodal, model_type, &Multimodal::model_type);
  const Family* family = multimodal == kMultimodal.end() ? &find_family(config, "") : nullptr;
  const auto classes = config.find<std::vector<std::string>>("architectures").value_or(std::vector<std::string>{});
  if (!classes.empty() && std::ranges::none_of(classes, generates_text)) {
    config.refuse("architectures", "which does not generate text; use a causal language model");
  }
  Decoder decoder = family != nullptr ? family->describe(config) : describe_text_model(config, *multimodal);
  decoder.family = model_type;
  return decoder;
}

}  // namespace halfweight
