"""Enforces `allowed_token_ids` and `bad_words` by giving the engine a token mask for each step, as grammars do."""

import math
from collections.abc import Iterable, Sequence

from halfweight.errors import InvalidArgument
from halfweight.sampling_params import SamplingParams
from halfweight.tokenizer import Tokenizer, require


class TokenFilter:
    """As in vLLM, a bad word's last token is barred once the completion ends with its other tokens."""

    def __init__(self, params: SamplingParams, tokenizer: Tokenizer | None, vocab_size: int) -> None:
        every_token = (1 << vocab_size) - 1 if params.allowed_token_ids is None else 0
        self._allowed = bytearray(every_token.to_bytes(math.ceil(vocab_size / 32) * 4, "little"))
        for token in params.allowed_token_ids or ():
            if not 0 <= token < vocab_size:
                raise InvalidArgument(f"allowed_token_ids holds {token}: give ids from 0 to {vocab_size - 1}")
            self._allowed[token // 8] |= 1 << token % 8
        self._barred_after: dict[tuple[int, ...], list[int]] = {}
        for word in params.bad_words or ():
            for spelling in (word.lstrip(), f" {word.lstrip()}"):
                tokens = require(tokenizer).encode(spelling, add_special_tokens=False)
                if tokens and tokens[-1] < vocab_size:
                    self._barred_after.setdefault(tuple(tokens[:-1]), []).append(tokens[-1])
        _clear(self._allowed, self._barred_after.pop((), ()))
        self._lengths = set(map(len, self._barred_after))
        if not any(self._allowed):
            raise InvalidArgument("allowed_token_ids and bad_words leave no token: allow at least one")

    def mask_after(self, tokens: Sequence[int]) -> bytes:
        mask = self._allowed.copy()
        for length in self._lengths:
            _clear(mask, self._barred_after.get(tuple(tokens[-length:]), ()))
        return bytes(mask)


def _clear(mask: bytearray, tokens: Iterable[int]) -> None:
    for token in tokens:
        mask[token // 8] &= ~(1 << token % 8)
