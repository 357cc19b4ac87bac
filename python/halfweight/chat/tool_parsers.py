"""Finds the tool calls in a reply as it streams. Only a well-formed call of a tool that was offered counts."""

import json
import re
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Protocol

from halfweight.chat.messages import JSON, arguments_json

# An opening tag that starts no valid call costs a scan of the reply. After this many, the rest is taken as content.
_MOST_FALSE_STARTS = 32

_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"[\s;,]*")
_NAME_THEN_ARGUMENTS = re.compile(r"([^\[]*)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str
    """A JSON object."""
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}")


class Parser(Protocol):
    def add(self, piece: str, *, last: bool) -> tuple[str, list[Call]]:
        """Takes more of the reply, and returns the content and the calls that are now certain.

        A call is returned whole, once it has ended. Text that only resembles a call is content.
        """


Found = tuple[list[Call], str, int]
"""The calls that were read, the text of any entries among them that are not calls, and the position after them."""

Reader = Callable[[str, int, Collection[str]], Found | None]
"""Reads what is written from a position in a text, given the tools' names. None: there is no call."""


def unfinished_tag(text: str, tag: str) -> int:
    """The length of the text's end that may be the start of the tag."""
    return next(size for size in reversed(range(len(tag))) if text.endswith(tag[:size]))


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _json_at(text: str, start: int) -> tuple[Any, int]:
    """The value, or None if there is none, and its end."""
    try:
        return JSON.raw_decode(text, _skip(_SPACE, text, start))
    except (RecursionError, ValueError):
        return None, start


def _as_call(value: Any, names: Collection[str]) -> Call | None:
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str) or name not in names:
        return None
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):  # Some models write the arguments as JSON text.
        arguments, _ = _json_at(arguments, 0)
    written = arguments_json(arguments)
    return None if written is None else Call(name, written)


def read_objects(text: str, start: int, names: Collection[str]) -> Found | None:
    """`{"name": ..., "parameters": ...}`, once or several times in a row."""
    calls: list[Call] = []
    while True:
        value, end = _json_at(text, start)
        if (call := _as_call(value, names)) is None:
            return (calls, "", start) if calls else None
        calls.append(call)
        start = _skip(_SEPARATOR, text, end)


def read_list(text: str, start: int, names: Collection[str]) -> Found | None:
    """`[{"name": ..., "arguments": ...}, ...]`, or `name[ARGS]{...}` as Mistral's later models write a call."""
    value, end = _json_at(text, start)
    if value is None and (head := _NAME_THEN_ARGUMENTS.match(text, start)):
        arguments, end = _json_at(text, head.end())
        value = {"name": head[1].strip(), "arguments": arguments}
    entries = [(entry, _as_call(entry, names)) for entry in (value if isinstance(value, list) else [value])]
    calls = [call for _, call in entries if call]
    return (calls, "".join(json.dumps(entry) for entry, call in entries if not call), end) if calls else None


class EnclosedCalls:
    """Parses a reply in which each call's JSON stands between two tags. White space around a call is dropped."""

    def __init__(self, names: Collection[str], opening: str, closing: str) -> None:
        self._names, self._opening, self._closing = names, opening, closing
        self._held = ""
        self._after_call = False
        self._in_call = False

    def add(self, piece: str, *, last: bool) -> tuple[str, list[Call]]:
        opening, closing = self._opening, self._closing
        self._held += piece
        if self._in_call and not last and closing not in self._held[-len(piece) - len(closing) :]:
            return "", []
        text, position = self._held, 0
        content: list[str] = []
        calls: list[Call] = []
        false_starts = 0
        while True:
            if self._after_call:
                position = _skip(_SPACE, text, position)
                self._after_call = position == len(text)
            start = text.find(opening, position) if false_starts < _MOST_FALSE_STARTS else -1
            self._in_call = start >= 0
            if start < 0:
                start = len(text) - (0 if last else unfinished_tag(text, opening))
                break
            body = start + len(opening)
            value, end = _json_at(text, body)
            end = _skip(_SPACE, text, end)
            following = text[end : end + len(closing)]
            closed = value is not None and (following == closing or (last and closing.startswith(following)))
            if closed and (call := _as_call(value, self._names)):
                content.append(text[position:start].rstrip())
                calls.append(call)
                position, self._after_call = end + len(following), True
            elif closed or last:
                resume = end if closed else body
                content.append(text[position:resume])
                position = resume
                false_starts += not closed
            else:  # Wait for more text, even after a closing tag, which may be inside one of the call's strings.
                break
        certain = text[position:start] if last else text[position:start].rstrip()
        self._held = text[position + len(certain) :]
        return "".join(content) + certain, calls


class AnnouncedCalls:
    """Parses a reply in which a tag announces calls. Nothing marks their end, so they wait until the reply ends."""

    def __init__(self, names: Collection[str], tag: str, read: Reader) -> None:
        self._names, self._tag, self._read = names, tag, read
        self._held = ""
        self._announced = False

    def add(self, piece: str, *, last: bool) -> tuple[str, list[Call]]:
        self._held += piece
        if last:
            return self._split(self._held)
        if self._announced:
            return "", []
        start = self._held.find(self._tag)
        self._announced = start >= 0
        certain = self._held[: start if self._announced else len(self._held) - unfinished_tag(self._held, self._tag)]
        certain = certain.rstrip()
        self._held = self._held[len(certain) :]
        return certain, []

    def _split(self, text: str) -> tuple[str, list[Call]]:
        content: list[str] = []
        calls: list[Call] = []
        position = searched = false_starts = 0
        while false_starts < _MOST_FALSE_STARTS and (start := text.find(self._tag, searched)) >= 0:
            searched = start + len(self._tag)
            if found := self._read(text, searched, self._names):
                content += (text[position:start].rstrip(), found[1])
                calls += found[0]
                position = searched = _skip(_SPACE, text, found[2])
            else:
                false_starts += 1
        return "".join(content) + text[position:], calls


class LeadingCalls:
    """Parses a reply that starts with calls in JSON, perhaps after a tag. Only tool names tell it from an answer."""

    def __init__(self, names: Collection[str], tag: str) -> None:
        self._names, self._tag = names, tag
        self._held = ""
        self._is_text = False

    def add(self, piece: str, *, last: bool) -> tuple[str, list[Call]]:
        if self._is_text:
            return piece, []
        self._held += piece
        text = self._held.lstrip().removeprefix(self._tag).lstrip()
        if last and (found := read_objects(text, 0, self._names)):
            return text[found[2] :], found[0]
        self._is_text = last or not (text.startswith("{") or self._tag.startswith(text))
        return self._held if self._is_text else "", []
