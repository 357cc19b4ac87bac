"""Small checkpoints and tokenizers, written by transformers and tokenizers."""

import contextlib
import copy
import json

import safetensors.torch
import tokenizers
import torch
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

VOCAB_SIZE = 333
CONTEXT = 256
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 256,
    "intermediate_size": 344,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": CONTEXT,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "tie_word_embeddings": False,
}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()


def write_model(folder, family="llama", *, dtype=torch.bfloat16, sparsity=0.0, shard_size="1GB", **settings):
    """A tiny checkpoint. Its attention is sharp and its norms and biases are random, so any fault moves the logits."""
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(SHAPE | settings))
    random_model(config, sparsity).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def model_class(config):
    multimodal = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM


@torch.no_grad()
def random_model(config, sparsity=0.0):
    torch.manual_seed(0)
    model = model_class(config).from_config(config, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if name.endswith(("sinks", "gate_up_proj_bias")):
            parameter.normal_(0, 3)  # Sinks then take a good share, and some activations reach gpt-oss's clamp.
        elif name.endswith("bias"):
            parameter.normal_(0, 0.3)
        elif parameter.ndim == 1:
            parameter.normal_(0 if config.model_type.startswith("gemma") else 1, 0.3)  # Gemma adds the 1 itself.
        elif ".layers." in name:
            parameter.normal_(0, (parameter.shape[-1] * (1 - sparsity)) ** -0.5)
            parameter *= torch.rand_like(parameter) >= sparsity
        else:
            parameter.normal_(0, 0.15)
    return model


def write_hollow_model(folder, **settings):
    """A Llama of any size that takes no room on disk: its weights are one hole in the file."""
    config = transformers.LlamaConfig(**(SHAPE | settings), dtype=torch.bfloat16)
    config.save_pretrained(folder)
    with torch.device("meta"):
        tensors = transformers.LlamaForCausalLM(config).state_dict()
    entries, size = {}, 0
    for name, tensor in tensors.items():
        entries[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [size, size + 2 * tensor.numel()]}
        size += 2 * tensor.numel()
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)


@contextlib.contextmanager
def edit_json(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


@contextlib.contextmanager
def edit_tensors(folder):
    tensors = {name: tensor.clone() for name, tensor in read_tensors(folder).items()}
    yield tensors
    safetensors.torch.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def read_tensors(folder):
    shards = map(safetensors.torch.load_file, folder.glob("*.safetensors"))
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def use_old_spelling(folder, type_key):
    """Rewrites the config as transformers 4 wrote it."""
    with edit_json(folder / "config.json") as config:
        rope = config.pop("rope_parameters")
        config["torch_dtype"] = config.pop("dtype")
        config["rope_theta"] = rope.pop("rope_theta")
        kind = rope.pop("rope_type")
        config["rope_scaling"] = None if kind == "default" else {type_key: kind, **rope}
        config.pop("layer_types", None)


def write_byte_tokenizer(folder):
    """A byte-level tokenizer like Llama 3's, with one token a byte. It has fewer tokens than the models have logits."""
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = tokenizers.Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return _save_tokenizer(tokenizer, folder)


def write_sentencepiece_tokenizer(folder):
    """Like Llama 2's and Mistral's: a space is part of the next word, and rare characters fall back to bytes."""
    merges = [("▁", "a"), ("▁", "b"), ("▁a", "b"), ("▁", "▁")]
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abc", *map("".join, merges)]
    tokenizer = tokenizers.Tokenizer(
        models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return _save_tokenizer(tokenizer, folder)


def _save_tokenizer(tokenizer, folder):
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder
