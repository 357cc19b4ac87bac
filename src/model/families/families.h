// From a Hugging Face config to a decoder. A setting that changes the function is implemented or refused by name.
#pragma once

#include "checkpoint/json.h"
#include "model/decoder.h"

namespace halfweight {

/// Hands the config to the family of its `model_type`. Of a multimodal model, it describes the text model.
Decoder describe_decoder(const JsonObject& config);

Decoder describe_chatglm(const JsonObject& config);
Decoder describe_gemma2(const JsonObject& file);
Decoder describe_gemma3(const JsonObject& file);
Decoder describe_gpt_oss(const JsonObject& file);
Decoder describe_granite(const JsonObject& config);
Decoder describe_granite_moe(const JsonObject& file);
Decoder describe_llama(const JsonObject& file);
Decoder describe_ministral3(const JsonObject& file);
Decoder describe_mistral(const JsonObject& file);
Decoder describe_mixtral(const JsonObject& file);
Decoder describe_olmo2(const JsonObject& file);
Decoder describe_opt(const JsonObject& config);
Decoder describe_phi3(const JsonObject& file);
Decoder describe_qwen2(const JsonObject& file);
Decoder describe_qwen3(const JsonObject& file);
Decoder describe_qwen3_moe(const JsonObject& file);
Decoder describe_smollm3(const JsonObject& file);

}  // namespace halfweight
