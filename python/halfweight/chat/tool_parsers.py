"""Finds where the tool calls stand in a reply as it streams, and has one of the `call_readers` read them."""

import re
from collections.abc import Callable, Sequence
from typing import Protocol

from halfweight.chat.call_readers import SPACE, Call, Functions, Reader, skip

# Each attempt to read a call that fails costs a scan of the reply, so their number is limited.
_MOST_FAILURES = 32
_LONGEST_START = 64  # How much of a reply is searched for the start of a call that has no tag.


class Parser(Protocol):
    def add(self, piece: str, *, last: bool) -> tuple[str, list[Call]]:
        """Takes more of the reply, and returns the content and the calls that are now certain.

        A call is returned whole, once it has ended. Text that only resembles a call is content.
        """


def unfinished_tag(text: str, tag: str) -> int:
    """The length of the text's end that may be the start of the tag."""
    return next(size for size in reversed(range(len(tag))) if text.endswith(tag[:size]))


class TaggedCalls:
    """Parses a reply in which calls follow one of the `openings`. White space around a call is dropped.

    Without a `closing` tag, a call is read when the next one opens or the reply ends.
    """

    def __init__(self, functions: Functions, read: Reader, openings: Sequence[str], closing: str = "") -> None:
        self._functions, self._read, self._openings, self._closing = functions, read, openings, closing
        self._opening = re.compile("|".join(map(re.escape, openings)))
        self._ends = [closing] if closing else openings
        self._held = ""
        self._after_call = False
        self._early_reads = 0  # How often the call that is open was found unfinished. 0 if none is open.

    def add(self, piece: str, *, last: bool) -> tuple[str, list[Call]]:
        self._held += piece
        if self._early_reads and not last:
            may_have_ended = any(end in self._held[-len(piece) - len(end) + 1 :] for end in self._ends)
            if not may_have_ended or self._early_reads > _MOST_FAILURES:
                return "", []
        text, position, closing = self._held, 0, self._closing
        content: list[str] = []
        calls: list[Call] = []
        false_starts = 0
        while True:
            if self._after_call:
                position = skip(SPACE, text, position)
                self._after_call = position == len(text)
            opening = self._opening.search(text, position) if false_starts < _MOST_FAILURES else None
            if opening is None:
                start = len(text) - (0 if last else max(unfinished_tag(text, tag) for tag in self._openings))
                break
            start = opening.start()
            found = self._read(text, opening.end(), self._functions)
            end = skip(SPACE, text, found.end) if found else start
            following = text[end : end + len(closing)]
            if found and (following == closing or (last and closing.startswith(following))):
                if found.calls:
                    content += (text[position:start].rstrip(), found.others)
                    calls += found.calls
                    position, self._after_call = end + len(following), True
                else:
                    content.append(text[position : found.end])
                    position = found.end
                self._early_reads = 0
            elif last:
                content.append(text[position : opening.end()])
                position = opening.end()
                false_starts += 1
            else:  # Wait for more text, even after a closing tag, which may be inside one of the call's strings.
                self._early_reads += 1
                break
        certain = text[position:start] if last else text[position:start].rstrip()
        self._held = text[position + len(certain) :]
        return "".join(content) + certain, calls


class LeadingCalls:
    """Parses a reply that may be calls from its start, perhaps after a `tag`. Only tool names tell it from an answer.

    Calls begin with one of `starts`, but for white space. Any other reply goes to the parser that `otherwise` makes.
    """

    def __init__(
        self,
        functions: Functions,
        read: Reader,
        starts: Sequence[str],
        tag: str = "",
        otherwise: Callable[[Functions], Parser] | None = None,
    ) -> None:
        self._functions, self._read, self._starts, self._tag = functions, read, starts, tag
        self._otherwise = otherwise(functions) if otherwise else None
        self._held: str | None = ""  # None once the reply has begun in another way.

    def add(self, piece: str, *, last: bool) -> tuple[str, list[Call]]:
        if self._held is not None:
            self._held = piece = self._held + piece
            text = piece.lstrip().removeprefix(self._tag).lstrip()
            begun = "".join(text[:_LONGEST_START].split())
            may_be_calls = any(start.startswith(begun[: len(start)]) for start in self._starts)
            if not last and (may_be_calls or self._tag.startswith(text)):
                return "", []
            if may_be_calls and (found := self._read(text, 0, self._functions)) and found.calls:
                return found.others + text[found.end :].lstrip(), found.calls
            self._held = None
        return self._otherwise.add(piece, last=last) if self._otherwise else (piece, [])
