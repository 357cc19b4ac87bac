"""What a tokenizer needs of a vocabulary, however it is stored."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import tokenizers

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
# A byte-level vocabulary spells the visible bytes of Latin-1 as themselves, and the others in order from U+0100.
_BYTE_LEVEL = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], 0x100))


class Vocabulary(Protocol):
    backend: tokenizers.Tokenizer | None
    """None if the vocabulary does not run on the tokenizers library. Text then never encodes to a special token."""
    config: Mapping[str, Any]
    """The settings of `tokenizer_config.json`, with the defaults of the tokenizer's class."""
    special_token_ids: frozenset[int]
    default_chat_template: str | None

    @property
    def token_count(self) -> int:
        """One more than the highest id."""

    def token_to_id(self, token: str) -> int | None: ...
    def id_to_token(self, token_id: int) -> str: ...
    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str: ...
    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...

    def encode_conversation(self, text: str) -> list[int]:
        """Encodes the output of a chat template as a complete prompt."""

    def grammar_source(self) -> Any:
        """The text of a tokenizer.json, or a picklable object that `llguidance.TokenizerWrapper` takes."""


def spelled_bytes(token: str) -> bytes:
    """The bytes of SentencePiece's token for one byte, or of a token of a byte-level vocabulary."""
    if byte := re.fullmatch("<0x([0-9A-F]{2})>", token):
        return bytes.fromhex(byte[1])
    return token.translate(_BYTE_LEVEL).encode("latin-1", errors="replace")
