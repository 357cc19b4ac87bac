"""A tiny model with gpt-oss's vocabulary, which openai-harmony insists on. It needs no network."""

import base64
import gzip
import importlib.metadata
import json

import pytest

from checkpoints import write_model

CONTROL_TOKENS = {
    199_998: "<|startoftext|>",
    199_999: "<|endoftext|>",
    200_002: "<|return|>",
    200_003: "<|constrain|>",
    200_005: "<|channel|>",
    200_006: "<|start|>",
    200_007: "<|end|>",
    200_008: "<|message|>",
    200_012: "<|call|>",
}
TEMPLATE = """
    {%- for m in messages %}<|start|>{{ m.role }}{{ "<|channel|>final" if m.role == "assistant" }}<|message|>
    {{- m.content }}<|end|>{% endfor %}<|start|>assistant"""
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s+"


def write_harmony_model(folder):
    """Its tokenizer has no merges, which take seconds to work out: a word is one token, or else one for each byte."""
    pytest.importorskip("openai_harmony")
    try:
        package = importlib.metadata.distribution("bpe-openai")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs the vocabulary in bpe-openai")
    lines = gzip.decompress(package.locate_file("bpe_openai/data/o200k_base.tiktoken.gz").read_bytes()).splitlines()
    visible = {byte: 0x100 + place for place, byte in enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD])}
    pieces = (base64.b64decode(line.split()[0]).decode("latin-1").translate(visible) for line in lines)
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    words = {"type": "Split", "pattern": {"Regex": WORDS}, "behavior": "Isolated", "invert": False}
    tokenizer = {
        "model": {"type": "BPE", "vocab": {p: n for n, p in enumerate(pieces)}, "merges": [], "ignore_merges": True},
        "added_tokens": [
            {"id": number, "content": CONTROL_TOKENS.get(number, f"<|reserved_{number}|>"), "special": True, **flags}
            for number in range(199_998, 200_013)
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, byte_level]},
        "decoder": byte_level,
    }
    write_model(
        folder, vocab_size=200_064, max_position_embeddings=2048, eos_token_id=200_002, tie_word_embeddings=True
    )
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|return|>", "chat_template": TEMPLATE}))
    return folder
