// Valid folders, as folder.h describes them: every way to store a tensor, and every family with each kind of RoPE.
#pragma once

#include <array>
#include <vector>

#include "fuzz/folder.h"
#include "support/tiny_model.h"

namespace halfweight::fuzz {

inline constexpr std::array kCheckpointSeeds = {
    R"({"model.safetensors": {"__metadata__": {"format": "pt"},
      "a": {"dtype": "F32", "shape": [2, 3], "values": [1065353216, 1199566848, 1], "data_offsets": [0, 24]},
      "b": {"dtype": "F16", "shape": [5], "values": [15360, 1, 31743]}, "c": {"dtype": "BF16", "shape": []}}})",
    R"({"model.safetensors": {"m.shape": {"dtype": "I64", "shape": [2], "values": [2, 70]},
      "m.compressed": {"dtype": "BF16", "shape": [18], "values": [16256]},
      "m.bitmask": {"dtype": "U8", "shape": [2, 9], "values": [1]},
      "m.row_offsets": {"dtype": "I64", "shape": [2], "values": [0, 9]}}})",
    R"({"model.safetensors": {"m.bias.shape": {"dtype": "I64", "shape": [1], "values": [3]},
      "m.bias.compressed": {"dtype": "F32", "shape": [2], "values": [1065353216]},
      "m.bias.bitmask": {"dtype": "U8", "shape": [1], "values": [5]},
      "m.bias.row_offsets": {"dtype": "I64", "shape": [1]}}})",
    R"({"model.safetensors.index.json": {"weight_map": {"m.shape": "1.safetensors", "m.bitmask": "2.safetensors"}},
      "1.safetensors": {"m.shape": {"dtype": "I64", "shape": [2, 1], "values": [2, 8]},
        "m.compressed": {"dtype": "F16", "shape": [2, 4], "values": [15360]}},
      "2.safetensors": {"m.bitmask": {"dtype": "U8", "shape": [2, 1], "values": [51, 165]}}})",
    R"({"model.safetensors": {"m.weight_orig": {"dtype": "F32", "shape": [2, 2], "values": [1065353216]},
      "m.weight_mask": {"dtype": "F16", "shape": [2, 2], "values": [0, 15360]},
      "embed_tokens.weight": {"dtype": "BF16", "shape": [4, 2], "values": [16256]},
      "lm_head.weight_mask": {"dtype": "BOOL", "shape": [4, 2], "values": [1, 0, 1]}}})",
    R"({"quantize_config.json": {"bits": 4, "group_size": 8, "desc_act": true, "dynamic": {"x": {"bits": 8}}},
      "model.safetensors": {"m.qweight": {"dtype": "I32", "shape": [2, 9], "values": [305419896, -1]},
      "m.qzeros": {"dtype": "I32", "shape": [2, 2], "values": [2004318071, 1]},
      "m.scales": {"dtype": "F16", "shape": [2, 9], "values": [15360, 1]},
      "m.g_idx": {"dtype": "I32", "shape": [16], "values": [1, 0]}}})",
    R"({"config.json": {"quantization_config": {"quant_method": "gptq", "bits": 8, "format": "gptq_v2"}},
      "model.safetensors": {"m.qweight": {"dtype": "I32", "shape": [3, 130], "values": [305419896]},
      "m.qzeros": {"dtype": "I32", "shape": [1, 33]}, "m.scales": {"dtype": "F32", "shape": [1, 130]}}})",
    R"({"config.json": {"quantization_config": {"quant_method": "awq", "group_size": 4, "version": "gemm"}},
      "model.safetensors": {"m.qweight": {"dtype": "I32", "shape": [11, 2], "values": [305419896, -1]},
      "m.qzeros": {"dtype": "I32", "shape": [3, 2], "values": [1]},
      "m.scales": {"dtype": "BF16", "shape": [3, 16], "values": [16256]}}})",
    R"({"config.json": {"quantization_config": {"quant_method": "compressed-tensors", "format": "pack-quantized",
      "config_groups": {"a": {"weights": {"num_bits": 4, "group_size": 3, "symmetric": false, "actorder": "group"}},
      "b": {"format": "int-quantized", "weights": {"num_bits": 8, "strategy": "channel"}}}}},
      "model.safetensors": {"m.weight_packed": {"dtype": "I32", "shape": [9, 1], "values": [305419896]},
      "m.weight_shape": {"dtype": "I64", "shape": [2], "values": [9, 5]},
      "m.weight_scale": {"dtype": "F16", "shape": [9, 2], "values": [15360]},
      "m.weight_zero_point": {"dtype": "I32", "shape": [2, 2], "values": [19088743]},
      "m.weight_g_idx": {"dtype": "I32", "shape": [5], "values": [0, 1]}}})",
    R"({"config.json": {"quantization_config": {"format": "int-quantized",
      "config_groups": {"a": {"weights": {"strategy": "block", "block_structure": [2, 3], "symmetric": false}}}}},
      "model.safetensors": {"m.shape": {"dtype": "I64", "shape": [2, 1], "values": [3, 8]},
      "m.compressed": {"dtype": "I8", "shape": [3, 4], "values": [1, -128]},
      "m.bitmask": {"dtype": "U8", "shape": [3, 1], "values": [51]},
      "m.weight_scale": {"dtype": "F32", "shape": [2, 3], "values": [1065353216]},
      "m.weight_zero_point": {"dtype": "I8", "shape": [2, 3], "values": [3, -4]}}})",
    R"({"config.json": {"quantization_config": {"quant_method": "fp8", "weight_block_size": [2, 4]}},
      "model.safetensors": {"m.weight": {"dtype": "F8_E4M3", "shape": [5, 6], "values": [1, 126, 128]},
      "m.weight_scale_inv": {"dtype": "F32", "shape": [3, 2], "values": [1065353216]},
      "m.input_scale": {"dtype": "F32", "shape": []}}})",
    R"({"config.json": {"quantization_config": {"quant_method": "fp8", "weight_block_size": [2, 4]}},
      "model.safetensors": {"e.down_proj": {"dtype": "F8_E4M3", "shape": [3, 4, 6], "values": [1, 126, 128]},
      "e.down_proj_scale_inv": {"dtype": "F32", "shape": [3, 2, 2], "values": [1065353216]},
      "m.weight": {"dtype": "F8_E4M3", "shape": [2, 3, 2]}, "m.weight_scale": {"dtype": "BF16", "shape": [2]}}})",
    R"({"config.json": {"quantization_config": {"quant_method": "mxfp4"}},
      "model.safetensors": {"e.down_proj_blocks": {"dtype": "U8", "shape": [2, 3, 2, 16], "values": [18, 247, 128]},
      "e.down_proj_scales": {"dtype": "U8", "shape": [2, 3, 2], "values": [127, 0, 130]}}})",
    R"({"model.safetensors": {"e.down_proj.shape": {"dtype": "I64", "shape": [3], "values": [2, 2, 9]},
      "e.down_proj.compressed": {"dtype": "BF16", "shape": [8], "values": [16256]},
      "e.down_proj.bitmask": {"dtype": "U8", "shape": [2, 2, 2], "values": [1]},
      "e.down_proj.row_offsets": {"dtype": "I64", "shape": [4], "values": [0, 2, 4, 6]}}})",
};

/// Each of these JSON patches is merged into each family's plain folder, to make one seed.
inline constexpr std::array kModelVariants = {
    R"({"generation_config.json": {"eos_token_id": [2, 3, -1], "bos_token_id": 1},
      "config.json": {"architectures": ["LlamaForCausalLM"], "hidden_act": "silu", "rms_norm_eps": 1e-5}})",
    R"({"config.json": {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2}, "attention_bias": true},
      "model.safetensors": {"$plan": "F32", "v_head.weight": {"dtype": "F32", "shape": [1]}}})",
    R"({"config.json": {"rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
      "high_freq_factor": 4, "original_max_position_embeddings": 8}, "layer_types": ["full_attention"]}})",
    R"({"config.json": {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4, "beta_fast": 32,
      "beta_slow": 1, "mscale": 1, "mscale_all_dim": 0.5, "truncate": false}}})",
    R"({"config.json": {"rope_scaling": {"type": "dynamic", "factor": 2}, "norm_topk_prob": false}})",
    R"({"config.json": {"partial_rotary_factor": 1, "original_max_position_embeddings": 8,
      "rope_scaling": {"type": "longrope", "short_factor": [1, 1.5], "long_factor": [2, 9]}}})",
    R"({"config.json": {"sliding_window": 16, "use_sliding_window": true, "layer_types": ["sliding_attention"],
      "do_layer_norm_before": false, "word_embed_proj_dim": 2}})",
    R"({"config.json": {"tie_word_embeddings": true, "quantization_config": {"quant_method": "compressed-tensors",
      "sparsity_config": {"format": "sparse-bitmask"}}},
      "model.safetensors": {"lm_head.weight": {"dtype": "BF16", "shape": [4, 8], "values": [0, 0]}}})",
    R"({"config.json": {"tie_word_embeddings": true},
      "model.safetensors": {"lm_head.weight_mask": {"dtype": "U8", "shape": [4, 8], "values": [1, 0]}}})",
    R"({"config.json": {"quantization_config": {"format": "naive-quantized", "config_groups": {
      "a": {"weights": {"num_bits": 4}}, "b": {"weights": {"strategy": "channel"}}}}}, "model.safetensors": {
      "model.layers.0.mlp.gate_proj.weight": {"dtype": "I8", "shape": [4, 8], "values": [1, -8]},
      "model.layers.0.mlp.gate_proj.weight_scale": {"dtype": "F16", "shape": [1], "values": [15360]},
      "model.layers.0.mlp.up_proj.weight": {"dtype": "I8", "shape": [4, 8], "values": [100, -3]},
      "model.layers.0.mlp.up_proj.weight_scale": {"dtype": "F16", "shape": [4, 1], "values": [15360, 1]}}})",
    R"({"config.json": {"num_hidden_layers": 2}, "model.safetensors": {"$strip": 6}})",
};

inline std::vector<Json> checkpoint_seeds() {
  std::vector<Json> seeds;
  seeds.reserve(kCheckpointSeeds.size());
  for (const char* seed : kCheckpointSeeds) seeds.push_back(Json::parse(seed));
  return seeds;
}

inline std::vector<Json> model_seeds() {
  test::TinySpec spec{.hidden_size = 8, .layers = 1, .heads = 2, .kv_heads = 1, .head_dim = 4, .ffn_size = 4};
  spec.vocab_size = 4;
  spec.max_positions = 16;
  spec.experts = 2;
  std::vector<Json> seeds;
  for (const char* family : test::kAllFamilies) {
    spec.family = family;
    const Json plain = {{kConfigName, Json::parse(test::tiny_config(spec))}, {kWeightsName, {{"$plan", "BF16"}}}};
    for (const char* variant : kModelVariants) seeds.emplace_back(plain).merge_patch(Json::parse(variant));
  }
  const auto add = [&](const Json& config, const char* tensors) {
    seeds.push_back({{kConfigName, config}, {kWeightsName, Json::parse(tensors)}});
  };
  spec.family = "gemma3_text";
  Json gemma = Json::parse(test::tiny_config(spec));
  gemma["rope_parameters"] = Json::parse(R"({"full_attention": {"rope_type": "linear", "factor": 8},
      "sliding_attention": {"rope_theta": 100}})");
  add({{"model_type", "gemma3"}, {"text_config", gemma}}, R"({"$plan": "BF16"})");

  spec.family = "gpt_oss";
  spec.ffn_size = 32;
  spec.hidden_size = 32;
  Json gpt_oss = Json::parse(test::tiny_config(spec));
  gpt_oss["quantization_config"] = {{"quant_method", "mxfp4"}};
  add(gpt_oss, R"({"$plan": "BF16",
      "model.layers.0.mlp.experts.gate_up_proj": null, "model.layers.0.mlp.experts.down_proj": null,
      "model.layers.0.mlp.experts.gate_up_proj_blocks": {"dtype": "U8", "shape": [2, 64, 1, 16], "values": [18, 247, 3]},
      "model.layers.0.mlp.experts.gate_up_proj_scales": {"dtype": "U8", "shape": [2, 64, 1], "values": [127, 120, 1]},
      "model.layers.0.mlp.experts.down_proj_blocks": {"dtype": "U8", "shape": [2, 32, 1, 16], "values": [129]},
      "model.layers.0.mlp.experts.down_proj_scales": {"dtype": "U8", "shape": [2, 32, 1], "values": [125]}})");
  return seeds;
}

}  // namespace halfweight::fuzz
