"""Byte-level BPE from `vocab.json` and `merges.txt`, split into words as GPT-2 or as Qwen does it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from halfweight.base.files import read_json_object, read_text
from halfweight.errors import Error, first_line
from halfweight.vocabulary.added_tokens import add_start_and_end, add_tokens, listed_tokens

_QWEN_WORD = "|".join(
    [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",  # English contractions.
        r"[^\r\n\p{L}\p{N}]?\p{L}+",  # Letters, with the space or sign before them.
        r"\p{N}",  # Each digit by itself.
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",  # Punctuation.
        r"\s*[\r\n]+|\s+(?!\S)|\s+",  # White space, less the last before a word.
    ]
)


def read_gpt2_merges(folder: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """OPT and SmolLM2 use this form."""
    backend = _read(folder, config)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))
    return backend


def read_qwen_merges(folder: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    backend = _read(folder, config)
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(_QWEN_WORD), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")), use_regex=False),
        ]
    )
    return backend


def _read(folder: Path, config: Mapping[str, Any]) -> tokenizers.Tokenizer:
    pieces, listed = read_json_object(folder / "vocab.json"), listed_tokens(folder, config)
    lines = read_text(folder / "merges.txt").split("\n")
    merges: list[Any] = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
    try:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, merges))
        backend.decoder = tokenizers.decoders.ByteLevel()
        add_tokens(backend, listed, config, only_known=False)
        add_start_and_end(backend, config)
    except Exception as error:  # The library has no exception type of its own.
        cause = first_line(error)
        raise Error(f"vocab.json and merges.txt in {folder} are no tokenizer ({cause}): download them again") from None
    return backend
