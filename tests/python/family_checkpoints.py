"""Small checkpoints and tokenizers of several families, laid out as the published ones are."""

import io
import json

import safetensors.torch
import sentencepiece
import tokenizers
import torch

from checkpoints import edit_tensors, read_tensors, write_model

OPT_350M = {"do_layer_norm_before": False, "word_embed_proj_dim": 96}
CORPUS = [
    "The river rises in the hills north of a quiet town.",
    "Hello, world! In 2024 it cost $3.50, a sop to philosophy.",
    "[Round 1] 问：你好 答：你好",
]

# Renamings from transformers' GLM to ChatGLM2, in order. Tensors that get the same name are concatenated.
_GLM_NAMES = {
    "model.embed_tokens": "transformer.embedding.word_embeddings",
    "model.norm": "transformer.encoder.final_layernorm",
    "model.layers": "transformer.encoder.layers",
    "lm_head": "transformer.output_layer",
    **{f"self_attn.{part}_proj": "self_attention.query_key_value" for part in "qkv"},
    "self_attn.o_proj": "self_attention.dense",
    "gate_up_proj": "dense_h_to_4h",
    "down_proj": "dense_4h_to_h",
}


def write_opt(folder, *, prefix=True, **settings):
    write_model(folder, "opt", **{"dtype": torch.float16, "ffn_dim": 344, "tie_word_embeddings": True} | settings)
    if not prefix:
        with edit_tensors(folder) as tensors:
            for name in list(tensors):
                tensors[name.removeprefix("model.")] = tensors.pop(name)
    return folder


def glm_parts(glm_tensors):
    """For each of ChatGLM2's tensors, the names of its parts in transformers' GLM."""
    parts = {}
    for name in sorted(glm_tensors, key=lambda name: ("q_proj" not in name, name)):
        fused = name
        for old, new in _GLM_NAMES.items():
            fused = fused.replace(old, new)
        parts.setdefault(fused, []).append(name)
    return parts


def unfused(folder, reference):
    """A ChatGLM2's tensors, under the names and in the shapes that they have in `reference`."""
    fused, tensors = read_tensors(folder), read_tensors(reference)
    for name, parts in glm_parts(tensors).items():
        tensors |= zip(parts, fused[name].split([len(tensors[part]) for part in parts]), strict=True)
    return tensors


def write_chatglm(root, **settings):
    """Two folders with the same weights: a ChatGLM2, and a `GlmForCausalLM` as its reference."""
    defaults = {"dtype": torch.float16, "rms_norm_eps": 1e-5, "pad_token_id": 0}
    reference = write_model(root / "glm", "glm", **defaults | settings)
    glm, tensors = json.loads((reference / "config.json").read_text()), read_tensors(reference)
    fused = {name: torch.cat([tensors[part] for part in parts]) for name, parts in glm_parts(tensors).items()}
    fused["transformer.rotary_pos_emb.inv_freq"] = torch.ones(glm["head_dim"] // 4)
    config = {
        "model_type": "chatglm",
        "architectures": ["ChatGLMModel"],
        "auto_map": {"AutoModel": "modeling_chatglm.ChatGLMForConditionalGeneration"},
        "add_bias_linear": False,
        "add_qkv_bias": True,
        "apply_query_key_layer_scaling": True,
        "apply_residual_connection_post_layernorm": False,
        "ffn_hidden_size": glm["intermediate_size"],
        "hidden_size": glm["hidden_size"],
        "kv_channels": glm["head_dim"],
        "layernorm_epsilon": glm["rms_norm_eps"],
        "multi_query_attention": True,
        "multi_query_group_num": glm["num_key_value_heads"],
        "num_attention_heads": glm["num_attention_heads"],
        "num_layers": glm["num_hidden_layers"],
        "original_rope": True,
        "padded_vocab_size": glm["vocab_size"],
        "post_layer_norm": True,
        "pre_seq_len": None,
        "quantization_bit": 0,
        "rmsnorm": True,
        "seq_length": glm["max_position_embeddings"],
        "eos_token_id": 2,
    }
    folder = root / "chatglm"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(fused, folder / "model.safetensors")
    return folder, reference


def use_bin_weights(folder, *, shards=1):
    """Replaces the folder's safetensors with PyTorch `.bin` files."""
    tensors = {name: tensor.clone() for name, tensor in read_tensors(folder).items()}
    for path in folder.glob("model*.safetensors*"):
        path.unlink()
    if shards == 1:
        torch.save(tensors, folder / "pytorch_model.bin")
        return folder
    file_of = {name: f"pytorch_model-{i % shards + 1:05}-of-{shards:05}.bin" for i, name in enumerate(tensors)}
    for file in set(file_of.values()):
        torch.save({name: tensors[name] for name in tensors if file_of[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": file_of}))
    return folder


def write_opt_tokenizer(folder):
    trained = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    trained.train_from_iterator(CORPUS * 2, vocab_size=320, special_tokens=special, show_progress=False)
    trained.save_model(str(folder))
    names = {"bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>", "pad_token": "<pad>"}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": True}
    tokens = {key: {"content": content, **flags} for key, content in names.items()}
    (folder / "special_tokens_map.json").write_text(json.dumps(tokens))
    config = {key: token | {"__type": "AddedToken"} for key, token in tokens.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"add_bos_token": True}))
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text(json.dumps({"model_type": "opt"}))
    return folder


def write_pieces(folder, config, **settings):
    """A `tokenizer.model`, by default with Llama 2's settings."""
    llama = {
        "model_type": "bpe",
        "vocab_size": 320,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    }
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, num_threads=1, minloglevel=2, **(llama | settings)
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_chatglm_tokenizer(folder):
    return write_pieces(folder, {"tokenizer_class": "ChatGLMTokenizer"})
