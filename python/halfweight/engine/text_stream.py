"""Turns tokens into text as they arrive, releasing only what will not have to be taken back."""

import bisect
from collections.abc import Collection, Sequence

from halfweight.sampling_params import SamplingParams
from halfweight.tokenizer import Tokenizer
from halfweight.vocabulary.interface import REPLACEMENT

_CHARACTER_BYTES = 4  # The longest UTF-8 character. An incomplete one thus spans at most three tokens.
_MOST_PENDING = 16
_SURROGATES = range(0xD800, 0xE000)


class Detokenizer:
    """Holds back the bytes of a character that is split over tokens."""

    def __init__(self, tokenizer: Tokenizer, *, skip_special_tokens: bool = True, kept: Collection[int] = ()) -> None:
        """The special tokens in `kept` are not skipped."""
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_token_ids if skip_special_tokens else frozenset()
        self._kept = kept
        self._pending: list[int] = []  # The tokens since the text last ended on a whole character.
        self._released = 0  # How many characters of the pending tokens' text have been returned.
        self._length = 0  # The length of the pending tokens' text.

    def add(self, token_id: int) -> str:
        if token_id in self._skipped and token_id not in self._kept:
            return ""
        if not self._pending and not (piece := self._tokenizer.piece(token_id)).endswith(REPLACEMENT):
            return piece
        self._pending.append(token_id)
        text = self._tokenizer.decode_continuation(self._pending)
        unreleased = text[self._released :]
        # Byte tokens decode to one U+FFFD each until they complete a character, which may be U+FFFD itself.
        if not text.endswith(REPLACEMENT) or len(text) < self._length:
            self._pending, self._released, self._length = [], 0, 0
            return unreleased

        if len(self._pending) >= _MOST_PENDING:  # Only the last tokens bear on what follows.
            del self._pending[:-_CHARACTER_BYTES]
            text = self._tokenizer.decode_continuation(self._pending)
        held = min(len(text) - len(text.rstrip(REPLACEMENT)), len(unreleased), _CHARACTER_BYTES - 1)
        self._released, self._length = len(text) - held, len(text)
        return unreleased[: len(unreleased) - held]

    def flush(self) -> str:
        """Returns the bytes that never completed a character, as replacement characters."""
        return self._tokenizer.decode_continuation(self._pending)[self._released :]


class StopScanner:
    """Cuts a text at the first stop string to be completed, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = tuple(sorted(stops))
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
        for end in range(len(self._held) + 1, len(text) + 1) if may_stop else ():
            if text.endswith(self._stops, 0, end):
                self._held, self.found = "", max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len)
                return text[: end - len(self.found)]
        safe = max(0, len(text) - self._longest + 1)
        while safe < len(text) and not self._begins_a_stop(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held

    def _begins_a_stop(self, text: str) -> bool:
        """In sorted order, the strings that begin with a text come right after it."""
        place = bisect.bisect_left(self._stops, text)
        return place < len(self._stops) and self._stops[place].startswith(text)


class TextRules:
    """How the tokens of a request's completions become text.

    A stop string may spell special tokens that are skipped in the text. The scanner then sees each such token as a
    stand-in, which is a surrogate and so occurs in no text, and looks for the stop string in that form too.
    """

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams) -> None:
        self.tokenizer = tokenizer
        self.params = params
        self.stops = {stop: stop for stop in params.stop_strings}
        """Maps each string that the scanner looks for to the user's stop string."""
        self.stand_ins: dict[int, str] = {}
        if not self.stops or not params.skip_special_tokens:
            return
        all_stops = "".join(self.stops)
        skipped = tokenizer.special_token_ids.difference(params.kept_special_token_ids)
        spelled = [(text, token) for token in skipped if (text := tokenizer.piece(token).strip()) and text in all_stops]
        spelled.sort(key=lambda pair: -len(pair[0]))
        forms = list(self.stops)
        for (spelling, token), stand_in in zip(spelled, map(chr, _SURROGATES), strict=False):
            self.stand_ins[token] = stand_in
            forms = [form.replace(spelling, stand_in) for form in forms]
        self.stops |= dict(zip(forms, self.stops, strict=True))


class TextStream:
    """The text of one completion, up to its stop string."""

    def __init__(self, rules: TextRules) -> None:
        params = rules.params
        self._rules = rules
        self._detokenizer = Detokenizer(
            rules.tokenizer, skip_special_tokens=params.skip_special_tokens, kept=params.kept_special_token_ids
        )
        self._scanner = StopScanner(list(rules.stops))
        self.stop: str | None = None
        """The stop string that has ended the text."""

    def add(self, token_id: int, *, may_stop: bool) -> str:
        piece = self._rules.stand_ins.get(token_id) or self._detokenizer.add(token_id)
        return self._release(self._scanner.add(piece, may_stop=may_stop)) if self._rules.stops else piece

    def flush(self) -> str:
        return self._release(self._scanner.add(self._detokenizer.flush()) + self._scanner.flush())

    def _release(self, text: str) -> str:
        if self._rules.stand_ins:
            text = text.encode(errors="ignore").decode()  # Drops the surrogates.
        if self.stop is None and self._scanner.found is not None:
            self.stop = self._rules.stops[self._scanner.found]
            if self._rules.params.include_stop_str_in_output:
                text += self.stop
        return text
