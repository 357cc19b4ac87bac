"""Tokens as log-probabilities show them: by name, and as bytes, which need not be whole characters."""

import contextlib
import json
import re

from halfweight.tokenizer import Tokenizer

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
# A byte-level vocabulary spells the visible bytes of Latin-1 as themselves, and the others in order from U+0100.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_LEVEL = dict(enumerate(_INVISIBLE, 0x100))


class TokenNames:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._spellings: dict[int, str] = {}
        with contextlib.suppress(ImportError):  # From a vocabulary that is not the tokenizers library's.
            if isinstance(source := tokenizer.grammar_source(), str):
                vocabulary = json.loads(source)["model"]["vocab"]
                if isinstance(vocabulary, dict):
                    self._spellings = {number: spelling for spelling, number in vocabulary.items()}

    def raw(self, token_id: int) -> bytes:
        piece = self._tokenizer.piece(token_id)
        spelling = self._spellings.get(token_id, _REPLACEMENT)
        if _REPLACEMENT not in piece or _REPLACEMENT in spelling:
            return piece.encode()
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", spelling):
            return bytes.fromhex(byte[1])
        return spelling.translate(_BYTE_LEVEL).encode("latin-1", errors="replace")

    def name(self, token_id: int) -> str:
        """Its text, or for part of a character its bytes, as OpenAI writes them. Such tokens so stay distinct."""
        piece, raw = self._tokenizer.piece(token_id), self.raw(token_id)
        if raw != piece.encode():
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
        return piece or f"token_id:{token_id}"  # Logits past the tokenizer's have no text.
