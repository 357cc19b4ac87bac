"""A vocabulary as llguidance takes it. Literal text in a grammar never becomes a special token."""

from collections.abc import Sequence
from typing import Any

import llguidance


class GrammarVocabulary:
    """`source` is what `Vocabulary.grammar_source` returns."""

    def __init__(self, source: Any, token_count: int, end_token_ids: Sequence[int]) -> None:
        ends = list(end_token_ids)
        wrapped = source if isinstance(source, str) else llguidance.TokenizerWrapper(source)
        self._plain = llguidance.LLTokenizer(wrapped, n_vocab=token_count, eos_token=ends, slices=[])
        # These four and `__call__` are what `TokenizerWrapper` reads.
        self.tokens = [self._plain.decode_bytes([token]) for token in range(token_count)]
        self.special_token_ids = [token for token in range(token_count) if self._plain.is_special_token(token)]
        self.eos_token_id, self.bos_token_id = ends[0], None

        self.end_token_ids = frozenset(ends)
        self.specials = {self.tokens[token].decode(errors="replace"): token for token in self.special_token_ids}
        """The ids of the special tokens, by their spelling. llguidance counts any added `<...>` token as special."""
        self._special = frozenset(self.special_token_ids)
        self.tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), n_vocab=token_count, eos_token=ends)

    def __call__(self, text: bytes) -> list[int]:
        """The tokens that llguidance forces where the grammar allows only this text.

        They are the tokenizer's own if those spell the same bytes without a special token. They would not where the
        text holds a special token's spelling, or where the tokenizer normalizes it.
        """
        tokens = self._plain.tokenize_bytes(text)
        if self._special.isdisjoint(tokens) and self._plain.decode_bytes(tokens) == text:
            return tokens
        return self._plain.greedy_tokenize(text.decode())
