// Mistral is Llama without biases, and with a sliding window unless the config sets it to null. Mixtral (Jiang et al.,
// arXiv 2401.04088) gives it experts. Ministral 3 scales up its queries beyond the context that it was first trained
// on.
#include "model/families/families.h"
#include "model/families/rope.h"
#include "model/families/settings.h"

namespace halfweight {
namespace {

Decoder read_mistral(const JsonObject& file) {
  const JsonObject config = file.with_defaults(R"({"max_position_embeddings": 131072, "num_key_value_heads": 8})");
  Decoder decoder = read_common_settings(config);
  read_rope(config, decoder);
  assign_windows(config, read_window(config), decoder);
  return decoder;
}

}  // namespace

Decoder describe_mistral(const JsonObject& file) {
  return read_mistral(file.with_defaults(R"({"sliding_window": 4096})"));
}

Decoder describe_ministral3(const JsonObject& file) {
  const JsonObject config = file.with_defaults(R"({"head_dim": 128, "max_position_embeddings": 262144,
      "rms_norm_eps": 1e-5, "llama_4_scaling_beta": null, "rope_parameters": {"type": "yarn", "rope_theta": 1e6,
      "factor": 16, "original_max_position_embeddings": 16384, "mscale": 1, "mscale_all_dim": 1,
      "llama_4_scaling_beta": 0.1}})");
  Decoder decoder = read_mistral(config);
  const JsonObject scaling = rope_scaling(config);
  if (scaling.find<double>("llama_4_scaling_beta").value_or(0) == 0) return decoder;
  decoder.query_growth = static_cast<float>(scaling.positive("llama_4_scaling_beta"));
  decoder.query_growth_period = scaling.integer("original_max_position_embeddings", 1, kMaxPositions);
  return decoder;
}

Decoder describe_mixtral(const JsonObject& file) {
  const JsonObject config = file.with_defaults(
      R"({"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2})");
  Decoder decoder = read_mistral(config);
  read_mixture(config, "num_local_experts", "intermediate_size", decoder);
  decoder.mixture.names = {{.router = "block_sparse_moe.gate",
                            .prefix = "block_sparse_moe.experts.",
                            .gate = "w1",
                            .up = "w3",
                            .down = "w2"}};
  for (const ExpertNames& names : usual_expert_names()) decoder.mixture.names.push_back(names);
  return decoder;
}

}  // namespace halfweight
