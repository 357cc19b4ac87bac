"""Tokenizes a prompt under a length limit, in time that depends on the limit and not on the length of the text."""

from collections.abc import Callable
from dataclasses import dataclass

from halfweight.errors import InvalidArgument

Encode = Callable[[str], list[int]]

_SLICE = 1 << 16  # The characters that are tokenized at a time when only the count is needed.
_TYPICAL_CHARACTERS = 4  # The length of a typical token.
_MARGIN = 256  # Tokens after a cut that are thrown away, since the cut may have changed them.


@dataclass(frozen=True)
class LengthLimit:
    most: int
    """A prompt of more tokens is refused."""
    keep: int | None = None
    """A prompt of more tokens is first truncated to its last `keep`."""


class PromptTooLong(InvalidArgument):
    def __init__(self, length: str, most: int) -> None:
        super().__init__(f"the prompt has {length} tokens: shorten it to {most}")
        self.length = length
        """The number of tokens as text: "812", or "over 9000" if counting stopped early."""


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
        if length > 2 * most + _MARGIN:  # Slicing adds tokens at each cut, but never this many.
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
    """Refuses a string with an unpaired surrogate, which no tokenizer accepts."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgument(f"character {error.start} of the text is not valid Unicode: use UTF-8") from None
    return text
