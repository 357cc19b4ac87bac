"""How models write tool calls: the grammar that forces them, and the parser that finds them in a reply."""

import json
import re
import secrets
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from halfweight.errors import InvalidArgument
from halfweight.server.fields import STRICT_JSON

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"[\s;,]*")
# Models are trained on this spacing, and with free spacing one can write blanks for ever.
_SPACING = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: str
    """A JSON object."""


class Parser(Protocol):
    def add(self, piece: str, *, last: bool) -> tuple[str, list[Call]]:
        """The content and the calls that are now certain. However a text is cut, they add up to the same.

        A call comes whole, once it has ended. What only resembles one is content.
        """


def _read_call(text: str, start: int) -> tuple[Call, int] | None:
    """The call that is written from `start`, and its end."""
    try:
        value, end = STRICT_JSON.raw_decode(text, start)
        name, arguments = value["name"], value.get("arguments", value.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = STRICT_JSON.decode(arguments)
        written = json.dumps(arguments, ensure_ascii=False)
        f"{name}{written}".encode()  # A lone surrogate would be refused when the client sends the call back.
    except (KeyError, RecursionError, TypeError, ValueError):
        return None
    if not isinstance(name, str) or not isinstance(arguments, dict):
        return None
    return Call(f"call_{secrets.token_hex(12)}", name, written), end


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


class _HermesParser:
    """Text, with each call's JSON between `OPEN` and `CLOSE`. The space around a call is dropped."""

    def __init__(self, _names: Collection[str]) -> None:
        self._held = ""
        self._after_call = False

    def add(self, piece: str, *, last: bool) -> tuple[str, list[Call]]:
        text, content = self._held + piece, ""
        calls: list[Call] = []
        while True:
            if self._after_call:
                text = text.lstrip()
                self._after_call = not text
            start = text.find(OPEN)
            if start < 0:
                partial = next(size for size in reversed(range(len(OPEN))) if text.endswith(OPEN[:size]))
                safe = len(text if last else text[: len(text) - partial].rstrip())
                self._held = text[safe:]
                return content + text[:safe], calls

            body = start + len(OPEN)
            read = _read_call(text, _skip(_SPACE, text, body)) if last or CLOSE in text[body:] else None
            rest = text[read[1] :].lstrip() if read else ""
            if read and (rest.startswith(CLOSE) or (last and CLOSE.startswith(rest))):
                content += text[:start].rstrip()
                calls.append(read[0])
                text, self._after_call = rest[len(CLOSE) :], True
            elif last:
                content += text[:body]
                text = text[body:]
            else:  # Even after a `CLOSE`, which may stand inside one of the call's strings.
                safe = len(text[:start].rstrip())
                self._held = text[safe:]
                return content + text[:safe], calls


class _LlamaParser:
    """A reply is either text, or nothing but calls' JSON. Only its names tell that from an answer in JSON."""

    _TAG = "<|python_tag|>"

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._held = ""
        self._is_text = False

    def add(self, piece: str, *, last: bool) -> tuple[str, list[Call]]:
        if self._is_text:
            return piece, []
        self._held += piece
        text = self._held.lstrip().removeprefix(self._TAG).lstrip()
        if last and (calls := self._calls(text)):
            return "", calls
        self._is_text = last or not (text.startswith("{") or self._TAG.startswith(text))
        return self._held if self._is_text else "", []

    def _calls(self, text: str) -> list[Call]:
        calls, position = [], 0
        while position < len(text):
            read = _read_call(text, position)
            if read is None or read[0].name not in self._names:
                return []
            calls.append(read[0])
            position = _skip(_SEPARATOR, text, read[1])
        return calls


@dataclass(frozen=True)
class Style:
    parser: Callable[[Collection[str]], Parser]
    """Makes one for a reply, given the tools' names."""
    arguments_key: str
    separator: str
    tagged: bool

    def grammar(
        self,
        schemas: Mapping[str, Mapping[str, Any]],
        tags: Mapping[str, str],
        *,
        several: bool,
        answer: Mapping[str, Any] | None = None,
    ) -> str:
        """Lark for calls of the tools, by name, or else for an `answer` of that schema. `tags` has each tag's Lark."""
        tools = [f"tool_{number}" for number in range(len(schemas))]
        any_tool = f"({' | '.join(tools)})"
        rules = [
            "start: call" + (f" ({json.dumps(self.separator)} call)*" if several else ""),
            f'call: {tags[OPEN]} "\\n" {any_tool} "\\n" {tags[CLOSE]}' if self.tagged else f"call: {any_tool}",
        ]
        for tool, (name, schema) in zip(tools, schemas.items(), strict=True):
            opening = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '
            rules.append(f'{tool}: {json.dumps(opening, ensure_ascii=False)} {tool}_arguments "}}"')
            rules.append(f"{tool}_arguments: %json {json.dumps({'type': 'object', **schema, **_SPACING})}")
        if answer is not None:
            rules[0] += " | answer"
            rules.append(f"answer: %json {json.dumps({**answer, **_SPACING})}")
        return "\n".join(rules)


HERMES = Style(_HermesParser, "arguments", "\n", tagged=True)
LLAMA = Style(_LlamaParser, "parameters", "; ", tagged=False)
STYLES = {"hermes": HERMES, "llama3_json": LLAMA}
"""By vLLM's names for them."""


def find_style(name: str, template: str) -> Style | None:
    """The style of that name, or with "auto" the one that the template teaches, if it is known."""
    if name != "auto":
        if name not in STYLES:
            raise InvalidArgument(f"tool_call_parser is {name!r}: choose one of auto, {', '.join(STYLES)}")
        return STYLES[name]
    if OPEN in template:  # Others have the same tags, with XML between them.
        return None if "<function=" in template or "<arg_key>" in template else HERMES
    return LLAMA if "<|start_header_id|>" in template and "tool_calls" in template else None
