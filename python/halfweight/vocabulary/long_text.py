"""Tokenizes a text of any length with work that follows the tokens that can be used, not the text."""

from collections.abc import Callable
from dataclasses import dataclass

from halfweight.errors import InvalidArgument

Encode = Callable[[str], list[int]]

_SLICE = 1 << 16  # Characters that are counted at a time.
_TYPICAL_CHARACTERS = 4  # For a token of ordinary text.
_MARGIN = 256  # Tokens after a cut that are thrown away, since the cut may have changed them.


@dataclass(frozen=True)
class LengthLimit:
    most: int
    """A prompt of more tokens is refused."""
    keep: int | None = None
    """A prompt of more tokens first loses its start."""


class PromptTooLong(InvalidArgument):
    def __init__(self, length: str, most: int) -> None:
        super().__init__(f"the prompt has {length} tokens: shorten it to {most}")
        self.length = length
        """As "812", or as "over 9000" if the rest was not counted."""


def encode_within(text: str, encode: Encode, limit: LengthLimit | None) -> tuple[list[int], bool]:
    """The tokens, and whether they are those of the whole text. Raises `PromptTooLong`."""
    if limit is None:
        return encode(text), True
    if limit.keep is not None and limit.keep <= limit.most:
        return _encode_end(text, encode, limit.keep)
    _refuse_if_far_too_long(text, encode, limit.most)
    token_ids = encode(text)
    if len(token_ids) > limit.most:
        raise PromptTooLong(str(len(token_ids)), limit.most)
    return token_ids, True


def _refuse_if_far_too_long(text: str, encode: Encode, most: int) -> None:
    """Counts slice by slice, because tokenizing megabytes at once takes seconds and a gigabyte."""
    if len(text) <= max(_SLICE, 2 * _TYPICAL_CHARACTERS * most):
        return
    length = 0
    for start in range(0, len(text), _SLICE):
        length += len(encode(text[start : start + _SLICE]))
        if length > 2 * most + _MARGIN:  # Far more than the cuts can have added.
            raise PromptTooLong(f"over {length // 2}", most)


def _encode_end(text: str, encode: Encode, keep: int) -> tuple[list[int], bool]:
    """Tokenizes ever longer ends of the text, until one has enough tokens."""
    size = max(_SLICE, _TYPICAL_CHARACTERS * (keep + _MARGIN))
    while size < len(text):
        token_ids = encode(text[-size:])
        if len(token_ids) >= keep + _MARGIN:
            return token_ids[-keep:], False
        size *= 2
    token_ids = encode(text)
    return token_ids[-keep:], len(token_ids) <= keep


def checked_unicode(text: str) -> str:
    """Refuses a string with half of a surrogate pair, which is no text that a tokenizer could take."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"character {error.start} of the text is not valid Unicode: use UTF-8") from None
    return text
