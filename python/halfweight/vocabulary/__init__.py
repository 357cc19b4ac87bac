"""The ways in which checkpoints store their tokens, behind one interface."""

from pathlib import Path
from typing import Any

from halfweight.base.files import read_json_object
from halfweight.vocabulary.added_tokens import token_text
from halfweight.vocabulary.chatglm import ChatGlm
from halfweight.vocabulary.hugging_face import Tokenizers, read_tokenizer_json
from halfweight.vocabulary.interface import Vocabulary
from halfweight.vocabulary.merges import read_gpt2_merges, read_qwen_merges
from halfweight.vocabulary.pieces import read_pieces

FILES = "tokenizer.json, nor a tokenizer.model or a vocab.json with merges.txt of a known tokenizer class"
"""Completes the error message "FOLDER has no ..."."""


_LLAMA_DEFAULTS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_GPT2_DEFAULTS = dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>")
_QWEN_DEFAULTS = {"eos_token": "<|endoftext|>"}
_DEFAULTS = {"llama": _LLAMA_DEFAULTS, "codellama": _LLAMA_DEFAULTS, "gpt2": _GPT2_DEFAULTS, "qwen2": _QWEN_DEFAULTS}
"""What transformers assumes for each class of tokenizer, where the config is silent."""
_READ_AS_SAVED = ("mistral", "mixtral", "mistral3", "ministral", "ministral3", "phi3", "granite", "granitemoe", "olmo2")
"""Families whose checkpoints may name Llama's class, but for which transformers goes by the files."""


def find_vocabulary(folder: Path) -> Vocabulary | None:
    """Reads the folder's vocabulary, if it has one. Without `tokenizer.json`, its class decides how text is split."""
    has_json, has_pieces = (folder / "tokenizer.json").exists(), (folder / "tokenizer.model").exists()
    has_merges = (folder / "vocab.json").exists() and (folder / "merges.txt").exists()
    if not (has_json or has_pieces or has_merges):
        return None
    config, model = _read_config(folder), read_json_object(folder / "config.json")
    family = model.get("model_type")
    name = config.get("tokenizer_class") or model.get("tokenizer_class") or ""
    kind = str(name).lower().removesuffix("fast").removesuffix("tokenizer")
    as_llama = kind in ("llama", "codellama") and family not in _READ_AS_SAVED
    if kind == "codellama":
        config["legacy"] = False  # Its class has no such setting.
    padding = {"padding_side": "left"} if as_llama else {}
    if has_json:
        backend = read_tokenizer_json(folder, config, as_llama=as_llama)
        defaults = _DEFAULTS.get(kind, {})
        # Some byte-level vocabularies name Llama's class, and have none of its tokens.
        fits_class = defaults and backend.token_to_id(defaults["eos_token"]) is not None
        return Tokenizers(backend, defaults | padding | config if fits_class else config)
    if has_merges and (kind == "qwen2" or family == "qwen2" or (not kind and family == "qwen3")):
        config = _QWEN_DEFAULTS | config
        return Tokenizers(read_qwen_merges(folder, config), config)
    if has_merges and (kind or family) in ("gpt2", "opt", None):
        config = _GPT2_DEFAULTS | config
        return Tokenizers(read_gpt2_merges(folder, config), config)
    if has_pieces and (kind or family) == "chatglm":
        return ChatGlm(folder, config)
    if has_pieces and kind in ("llama", "codellama", "pretrained", "tokenizersbackend", ""):
        backend, config = read_pieces(folder, config, as_llama=as_llama)
        return Tokenizers(backend, padding | config)
    return None


def _read_config(folder: Path) -> dict[str, Any]:
    """As in transformers, `special_tokens_map.json` overrides a config that is too old to list its added tokens."""
    settings, tokens = (
        read_json_object(folder / f"{name}.json") for name in ("tokenizer_config", "special_tokens_map")
    )
    files = (tokens, settings) if "added_tokens_decoder" in settings else (settings, tokens)
    entries = [entry for file in files for entry in file.items()]
    # A null says that there is no such token. The first conversions of LLaMA have "" where they mean the usual one.
    config: dict[str, Any] = {key: None for key, value in entries if value is None and key.endswith("_token")}
    return config | {key: value for key, value in entries if value is not None and token_text(value) != ""}
