"""A tokenizer for generated weights, so that a benchmark pays for text as it does with a real model."""

import contextlib
import itertools
import json
import string
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tokenizers

from halfweight import SyntheticModel, _native

_END = "<|end|>"


@contextlib.contextmanager
def with_tokenizer(source: Path | SyntheticModel, options: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """`LLM`'s options, with a tokenizer if the weights are generated and none is named. Load within the block."""
    if isinstance(source, Path) or options.get("tokenizer") is not None:
        yield options
        return
    config = json.loads(_native.synthetic_config(source.shape))
    with tempfile.TemporaryDirectory(prefix="halfweight-") as folder:
        _byte_level(config.get("padded_vocab_size") or config["vocab_size"]).save(f"{folder}/tokenizer.json")
        Path(folder, "tokenizer_config.json").write_text(json.dumps({"eos_token": _END}))
        yield {**options, "tokenizer": folder}


def _byte_level(size: int) -> tokenizers.Tokenizer:
    """The 256 bytes, then made-up words of a space and four letters, then the end of text that grammars need."""
    words = ("Ġ" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    pieces = itertools.chain(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), words)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(pieces, range(size - 1), strict=False)), []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    return tokenizer
