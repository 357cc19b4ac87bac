"""Runs a vocabulary on the tokenizers library, and reads that library's own file, `tokenizer.json`."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from halfweight.base.files import read_text
from halfweight.errors import Error
from halfweight.vocabulary.added_tokens import add_tokens, listed_tokens
from halfweight.vocabulary.pieces import use_llama_spaces

# From this many ids on, decoding takes long enough to be worth releasing the GIL.
_MANY_IDS = 1000


class Tokenizers:
    """A `Vocabulary` on the tokenizers library."""

    def __init__(self, backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
        self.config = config
        self._backend = backend
        self.backend: tokenizers.Tokenizer | None = backend
        added = backend.get_added_tokens_decoder()
        self.special_token_ids = frozenset(number for number, token in added.items() if token.special)
        self.default_chat_template: str | None = None

    @functools.cached_property
    def token_count(self) -> int:
        return int(max(self._backend.get_vocab().values(), default=-1)) + 1

    def token_to_id(self, token: str) -> int | None:
        number = self._backend.token_to_id(token)
        return None if number is None else int(number)

    def id_to_token(self, token_id: int) -> str:
        return str(self._backend.id_to_token(token_id))

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        if len(token_ids) >= _MANY_IDS:
            return str(self._backend.decode_batch([list(token_ids)], skip_special_tokens=skip_special_tokens)[0])
        return str(self._backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens))

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this releases the GIL and computes no offsets.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def encode_conversation(self, text: str) -> list[int]:
        return self.encode(text, add_special_tokens=False)

    def grammar_source(self) -> str:
        return str(self._backend.to_str())


def read_tokenizer_json(folder: Path, config: Mapping[str, Any], *, as_llama: bool) -> tokenizers.Tokenizer:
    """`as_llama` lets the config, not the file, say where a SentencePiece vocabulary puts a space before a text."""
    path = folder / "tokenizer.json"
    source = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # The library has no exception type of its own.
        raise Error(f"{path} is not a valid tokenizer ({error}): download it again") from None
    backend.no_truncation()
    backend.no_padding()
    if as_llama and getattr(backend.model, "byte_fallback", False):
        use_llama_spaces(backend, config)
    add_tokens(backend, listed_tokens(folder, config), config, only_known=True)
    return backend
