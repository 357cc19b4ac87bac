// From a Hugging Face config to a decoder. A setting that changes the function is implemented or refused by name.
#pragma once

#include "checkpoint/json.h"
#include "model/decoder.h"

namespace halfweight {

/// Hands the config to the family of its `model_type`.
Decoder describe_decoder(const JsonObject& config);

Decoder describe_chatglm(const JsonObject& config);
Decoder describe_llama(const JsonObject& config);
Decoder describe_mistral(const JsonObject& config);
Decoder describe_opt(const JsonObject& config);
Decoder describe_qwen2(const JsonObject& config);
Decoder describe_qwen3(const JsonObject& config);

}  // namespace halfweight
