"""How each family of models writes tool calls. A style is one entry of `_STYLES`, with a parser."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from halfweight import grammar
from halfweight.chat.tool_parsers import AnnouncedCalls, EnclosedCalls, LeadingCalls, Parser, read_list

RESULT_TAGS = ("<tool_response>", "</tool_response>")
"""The tags put around a tool's result, for a template that has no place for one."""


@dataclass(frozen=True, kw_only=True)
class ToolStyle:
    name: str
    """The value of `--tool-call-parser`, as in vLLM."""
    is_in: Callable[[str], bool]
    """Whether a template's source teaches this style."""
    parser: Callable[[Collection[str]], Parser]
    """Creates the parser for one reply, given the names of the tools that may be called."""
    tags: tuple[str, ...] = ()
    """The parts of the layout that may be tokens of their own."""

    # The layout: `opening`, calls with `separator` between them, and `closing`.
    opening: str = ""
    call: str
    """The text of one call, with NAME for the tool's name, and ARGUMENTS for the JSON of its arguments."""
    separator: str
    closing: str = ""

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """The text of calls, from each one's name and the JSON of its arguments."""
        written = (arguments.join(self._around_arguments(name)) for name, arguments in calls)
        return self.opening + self.separator.join(written) + self.closing

    def lark(self, arguments: Mapping[str, str], *, several: bool) -> str:
        """Lark rules, of which `calls` matches the reply. `arguments` maps each tool to Lark for its arguments."""
        more = f"({self._lark(self.separator)} call)*" if several else ""
        rules = [
            f"calls: {self._lark(self.opening)} call {more} {self._lark(self.closing)}",
            "call: " + " | ".join(f"tool_{number}" for number in range(len(arguments))),
        ]
        before, after = self.call.split("ARGUMENTS")
        for number, (name, lark) in enumerate(arguments.items()):
            rules.append(f"tool_{number}: {self._lark(before, name)} arguments_{number} {self._lark(after)}")
            rules.append(f"arguments_{number}: {lark}")
        return "\n".join(rules)

    def _spelled(self, name: str) -> str:
        return json.dumps(name, ensure_ascii=False)[1:-1] if '"NAME"' in self.call else name

    def _around_arguments(self, name: str) -> list[str]:
        return [part.replace("NAME", self._spelled(name)) for part in self.call.split("ARGUMENTS")]

    def _lark(self, layout: str, name: str = "") -> str:
        """Lark for a part of the layout. The name goes in last, so that it stays text even if it spells a tag."""
        parts = re.split(f"({'|'.join(map(re.escape, self.tags)) or '(?!)'})", layout)
        return " ".join(
            grammar.marker(part) if part in self.tags else grammar.literal(part.replace("NAME", self._spelled(name)))
            for part in parts
            if part
        )


def _has_xml_calls(source: str) -> bool:
    """True of Qwen3-Coder's, GLM-4.5's and Functionary's templates, which otherwise resemble Hermes' or Llama's."""
    return "<function=" in source or "<arg_key>" in source


_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'

HERMES = ToolStyle(
    name="hermes",
    is_in=lambda source: "<tool_call>" in source and not _has_xml_calls(source),
    parser=partial(EnclosedCalls, opening="<tool_call>", closing="</tool_call>"),
    tags=("<tool_call>", "</tool_call>"),
    call=f"<tool_call>\n{_JSON_CALL}\n</tool_call>",
    separator="\n",
)
LLAMA = ToolStyle(
    name="llama3_json",
    is_in=lambda source: "<|start_header_id|>" in source and "tool_calls" in source and not _has_xml_calls(source),
    parser=partial(LeadingCalls, tag="<|python_tag|>"),
    call='{"name": "NAME", "parameters": ARGUMENTS}',
    separator="; ",
)
MISTRAL = ToolStyle(
    name="mistral",
    is_in=lambda source: "[TOOL_CALLS]" in source or "[AVAILABLE_TOOLS]" in source,
    parser=partial(AnnouncedCalls, tag="[TOOL_CALLS]", read=read_list),
    tags=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    opening="[TOOL_CALLS][",
    call=_JSON_CALL,
    separator=", ",
    closing="]",
)
MISTRAL_7B = replace(MISTRAL, is_in=lambda source: "[TOOL_CALLS] [" in source, opening="[TOOL_CALLS] [")
LATER_MISTRAL = replace(
    MISTRAL,
    is_in=lambda source: "[TOOL_CALLS]" in source and "[ARGS]" in source,
    opening="",
    call="[TOOL_CALLS]NAME[ARGS]ARGUMENTS",
    separator="",
    closing="",
)
GRANITE = replace(
    MISTRAL,
    name="granite",
    is_in=lambda source: "<|tool_call|>" in source and "<|start_of_role|>" in source,
    parser=partial(AnnouncedCalls, tag="<|tool_call|>", read=read_list),
    tags=("<|tool_call|>",),
    opening="<|tool_call|>[",
)

_STYLES = (HERMES, LLAMA, LATER_MISTRAL, MISTRAL_7B, MISTRAL, GRANITE)
"""A template's style is the first of these that matches it."""
TOOL_CALL_PARSERS = ("auto", *dict.fromkeys(style.name for style in _STYLES))
TOOL_TAGS = (*RESULT_TAGS, *(tag for style in _STYLES for tag in style.tags))


def find_tool_style(name: str, source: str) -> ToolStyle | None:
    """The style of that name, or with "auto" the one that the template teaches, if it is known."""
    candidates = [style for style in _STYLES if name in ("auto", style.name)]
    return next((style for style in candidates if style.is_in(source)), None if name == "auto" else candidates[-1])


def to_json(value: Any) -> str:
    """JSON as chat templates write it, without escaping characters outside ASCII."""
    return json.dumps(value, ensure_ascii=False)
