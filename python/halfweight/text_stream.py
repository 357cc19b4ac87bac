"""Turns tokens into text as they arrive, releasing only what will not have to be taken back."""

from collections.abc import Sequence

from halfweight.tokenizer import Tokenizer
from halfweight.vocabulary.interface import REPLACEMENT

_CHARACTER_BYTES = 4  # At most. So an unfinished character has fewer tokens, and decodes to fewer replacements.
_MOST_PENDING = 16


class Detokenizer:
    """Holds back the bytes of a character that is split over tokens."""

    def __init__(self, tokenizer: Tokenizer, *, skip_special_tokens: bool = True) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_token_ids if skip_special_tokens else frozenset()
        self._pending: list[int] = []  # The tokens since the text last ended on a whole character.
        self._released = 0  # The characters of theirs that have been returned.
        self._length = 0  # Of their text.

    def add(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        if not self._pending and not (piece := self._tokenizer.piece(token_id)).endswith(REPLACEMENT):
            return piece
        self._pending.append(token_id)
        text = self._tokenizer.decode_continuation(self._pending)
        unreleased = text[self._released :]
        # Byte fallback gives a replacement for each byte until they form a character, which may be U+FFFD itself.
        if not text.endswith(REPLACEMENT) or len(text) < self._length:
            self._pending, self._released, self._length = [], 0, 0
            return unreleased

        if len(self._pending) >= _MOST_PENDING:  # Only the last tokens bear on what follows.
            del self._pending[:-_CHARACTER_BYTES]
            text = self._tokenizer.decode_continuation(self._pending)
        held = min(len(text) - len(text.rstrip(REPLACEMENT)), len(unreleased), _CHARACTER_BYTES - 1)
        self._released, self._length = len(text) - held, len(text)
        return unreleased[: len(unreleased) - held]

    def finish(self) -> str:
        """Bytes that never became a character, as replacement characters."""
        return self._tokenizer.decode_continuation(self._pending)[self._released :]


class StopScanner:
    """Cuts a text at the first stop string to be completed, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str], *, include_stop: bool = False) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._longest = max(map(len, stops), default=0)
        self._held = ""
        self.found: str | None = None

    def add(self, piece: str, *, may_stop: bool = True) -> str:
        """Without `may_stop`, the stop strings that end in this piece are ordinary text."""
        if not self._stops:
            return piece
        if self.found is not None:
            return ""
        text = self._held + piece
        places = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), len(stop)) for stop in self._stops)
        if may_stop and (matches := [(start + size, start) for start, size in places if start >= 0]):
            end, start = min(matches)
            self._held, self.found = "", text[start:end]
            return text[: end if self._include_stop else start]
        starts = range(max(0, len(text) - self._longest + 1), len(text))
        safe = next((i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        return self._held
