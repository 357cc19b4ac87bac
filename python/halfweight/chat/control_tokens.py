"""Keeps users' text from spelling the tokens that give a conversation its structure.

`Escaper` puts `MARK` after the first character of each such spelling, so the tokenizer does not find the token there.
The rendered prompt is then tokenized in one piece, by a tokenizer that deletes the marks once it has looked for added
tokens. So the spelling is split as the plain text that it is, and every other token stays as it would have been.
A token of one character has no inside to mark, so a number stands in for it, which the tokenizer turns back likewise.
"""

import re
import secrets
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

import tokenizers

from halfweight.errors import InvalidArgument
from halfweight.vocabulary.interface import Vocabulary


def _secret_number() -> str:
    """A random mark, of digits since templates leave those unchanged. Only the first is a 9, so two cannot overlap."""
    return "9" + "".join(secrets.choice("012345678") for _ in range(19))


MARK = _secret_number()

MAX_VALUES = 250_000
"""The most strings, numbers, lists and objects in a conversation, with its tools and template variables."""
MAX_SPELLINGS = 100_000
"""The most times that a conversation's text may spell a control token."""

_SLICE = 1 << 16  # Characters that are searched at a time, since a search keeps the GIL.


def _is_markup(spelling: str) -> bool:
    """Whether an added token looks like a tag, unlike the words and spaces that any template contains by chance."""
    is_tag = re.search(r"\w", spelling) and re.search(r"[^\w\s\u2581]", spelling)
    emoji_or_private = (unicodedata.category(letter) in ("So", "Co") for letter in spelling.replace("\u2581", ""))
    return bool(is_tag) or any(emoji_or_private)


def _any_rest(rests: Iterable[str]) -> str:
    """A regex for any of the strings, or for a prefix of one at the end of the text, which the next text may complete.

    The regex is a trie, so a search does not slow down with the number of strings.
    """
    branches: dict[str, list[str]] = {}
    for rest in rests:
        if not rest:
            return ""
        branches.setdefault(rest[0], []).append(rest[1:])
    return "(?:" + "".join(f"{re.escape(first)}{_any_rest(more)}|" for first, more in branches.items()) + r"\s*+\Z)"


class ControlTokens:
    """The special tokens of a vocabulary, and its other added tokens that `markup` spells or that are `declared`."""

    def __init__(self, vocabulary: Vocabulary, markup: str, declared: Collection[str]) -> None:
        self._vocabulary = vocabulary
        backend: Any = vocabulary.backend
        self._added = backend.get_added_tokens_decoder() if backend else {}
        self._spellings = {
            number: token.content
            for number, token in self._added.items()
            if token.special or token.content in declared or (token.content in markup and _is_markup(token.content))
            # A character that is one of the model's own pieces, as when "!" is the pad token, has no other spelling.
            if len(token.content) > 1 or backend.model.token_to_id(token.content) != number
        }
        self._stand_ins = {text: _secret_number() for text in self._spellings.values() if len(text) == 1}
        self._originals = {MARK: ""} | {number: text for text, number in self._stand_ins.items()}
        self._longest = max(map(len, self._spellings.values()), default=0)
        self._pattern = re.compile(
            "|".join(
                f"{re.escape(first)}(?={_any_rest(text[1:] for text in self._spellings.values() if text[0] == first)})"
                for first in {text[0] for text in self._spellings.values()}
            )
            or r"\A(?!)"
        )

    def marks(self, text: str) -> Iterable[tuple[int, str]]:
        """The position of each character that starts a spelling, and the marked text that takes its place."""
        for start in range(0, len(text), _SLICE):
            for match in self._pattern.finditer(text, start, start + _SLICE + self._longest):
                if match.start() < start + _SLICE:
                    yield match.start(), self._stand_ins.get(match[0], match[0] + MARK)

    def unmarked(self, text: str) -> str:
        for mark, original in self._originals.items():
            text = text.replace(mark, original)
        return text

    def encode(self, text: str) -> list[int]:
        """The tokens of a rendered prompt, which may hold marks."""
        if not any(mark in text for mark in self._originals):
            return self._vocabulary.encode_conversation(text)
        backend = self._unmarking_backend
        (encoding,) = backend.encode_batch([text], add_special_tokens=False)
        token_ids: list[int] = []
        for position, number in enumerate(encoding.ids):
            if number in self._spellings and MARK in text[slice(*encoding.token_to_chars(position))]:
                # The model's own pieces include the token, as a Unigram's do. Its characters stand in for it.
                token_ids += (
                    piece.id for letter in self._spellings[number] for piece in backend.model.tokenize(letter)
                )
            else:
                token_ids.append(number)
        return token_ids

    @cached_property
    def _unmarking_backend(self) -> Any:
        """A tokenizer that deletes the marks. It shares the original's model, so it costs little time or memory."""
        original: Any = self._vocabulary.backend
        backend = tokenizers.Tokenizer(original.model)
        steps = [*(tokenizers.normalizers.Replace(*pair) for pair in self._originals.items()), original.normalizer]
        backend.normalizer = tokenizers.normalizers.Sequence([step for step in steps if step is not None])
        backend.pre_tokenizer = original.pre_tokenizer
        added = []
        for number, token in sorted(self._added.items()):
            flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
            # A normalized token is looked for after the marks have gone: right for digits, wrong for a control token.
            normalized = (token.normalized or token.content.isdigit()) and number not in self._spellings
            added.append(tokenizers.AddedToken(token.content, normalized=normalized, **flags))
        backend.add_tokens(added)
        return backend


class Escaper:
    """Copies the values of one conversation into JSON's plain types, with marks in their strings."""

    def __init__(self, marks: Callable[[str], Iterable[tuple[int, str]]]) -> None:
        self._marks = marks
        self._values = self._spellings = 0

    def copy(self, value: Any) -> Any:
        try:
            return self._copy(value)
        except RecursionError:
            raise InvalidArgument("a message, a tool or a template variable is nested too deeply: flatten it") from None

    def _copy(self, value: Any) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise InvalidArgument(f"the conversation and its tools hold over {MAX_VALUES:,} values: send fewer")
        if isinstance(value, str):
            return self._marked_unless_name(str.__str__(value))  # A template must not reach a subclass's methods.
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int | float):
            return int(value) if isinstance(value, int) else float(value)
        if isinstance(value, Mapping):
            return {self._marked_unless_name(str(key)): self._copy(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._copy(item) for item in value]
        raise InvalidArgument(f"a chat template cannot take {value!r:.60}: give strings, numbers, lists and dicts")

    def _marked_unless_name(self, text: str) -> str:
        """A template must recognize keys, roles and types, even where a word such as `user` is a special token."""
        return text if text.isascii() and text.isidentifier() else self.marked(text)

    def marked(self, text: str) -> str:
        pieces: list[str] = []
        start = 0
        for place, marked in self._marks(text):
            self._spellings += 1
            if self._spellings > MAX_SPELLINGS:
                raise InvalidArgument(
                    f"the conversation spells control tokens over {MAX_SPELLINGS:,} times: shorten it"
                )
            pieces += (text[start:place], marked)
            start = place + 1
        return "".join(pieces) + text[start:]
