"""How each family of models writes tool calls. A style is one entry of `_STYLES`."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from halfweight import grammar
from halfweight.chat.argument_syntax import JSON_ARGUMENTS, ArgumentSyntax, JsonArguments, NamedArguments
from halfweight.chat.call_readers import Functions, Reader, read_json, read_mistral, read_objects, read_python, read_xml
from halfweight.chat.signs import Signs, has, has_either
from halfweight.chat.tool_parsers import LeadingCalls, Parser, TaggedCalls
from halfweight.errors import InvalidArgument
from halfweight.grammar.limits import SOURCE_BYTES

RESULT_TAGS = ("<tool_response>", "</tool_response>")
"""The tags put around a tool's result, for a template that has no place for one."""


@dataclass(frozen=True, kw_only=True)
class ToolStyle:
    name: str
    """The value of `--tool-call-parser`, as in vLLM."""
    alias: str | None = None
    """Another of vLLM's names for it."""
    is_in: Signs
    """Whether a template's source teaches this style."""
    parser: Callable[[Functions], Parser] | None
    """Creates the parser for one reply. Harmony has none, since its calls are messages beside the answer."""
    constrained_parser: Callable[[Functions], Parser] | None = None
    """Takes the place of `parser` for a reply that follows the grammar, if that spells some values differently."""
    tags: tuple[str, ...] = ()
    """The parts of the layout that may be tokens of their own."""
    result_role: str = "tool"
    """The role in which the model expects a tool's result."""

    # The layout: `opening`, calls with `separator` between them, and `closing`.
    opening: str = ""
    call: str
    """The text of one call, with NAME for the tool's name, and ARGUMENTS for its arguments."""
    arguments: ArgumentSyntax = JSON_ARGUMENTS
    separator: str | None
    """None if a reply ends with its first call."""
    closing: str = ""

    def write(self, calls: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
        """The text of calls, from each one's name and arguments."""
        written = (self.arguments.write(arguments).join(self._around_arguments(name)) for name, arguments in calls)
        return self.opening + (self.separator or "").join(written) + self.closing

    def lark(self, functions: Functions, *, several: bool) -> str:
        """Lark rules, of which `calls` matches calls of the functions."""
        more = f"({self.layout_lark(self.separator)} call)*" if several and self.separator is not None else ""
        rules = [
            f"calls: {self.layout_lark(self.opening)} call {more} {self.layout_lark(self.closing)}",
            "call: " + " | ".join(f"tool_{number}" for number in range(len(functions))),
        ]
        before, after = self.call.split("ARGUMENTS")
        size = 0
        for number, (name, function) in enumerate(functions.items()):
            rule = f"arguments_{number}"
            rules.append(f"tool_{number}: {self.layout_lark(before, name)} {rule} {self.layout_lark(after)}")
            for written in self.arguments.lark(rule, function):  # Each parameter may repeat the shared definitions.
                if (size := size + len(written)) > SOURCE_BYTES:
                    raise InvalidArgument(f"the tools' grammar has over {SOURCE_BYTES:,} bytes: simplify their schemas")
                rules.append(written)
        return "\n".join(rules)

    def layout_lark(self, layout: str, name: str = "") -> str:
        """Lark for a part of the layout. The name goes in last, so that it stays text even if it spells a tag."""
        parts = re.split(f"({'|'.join(map(re.escape, self.tags)) or '(?!)'})", layout)
        return " ".join(
            grammar.marker(part) if part in self.tags else grammar.literal(part.replace("NAME", self._spelled(name)))
            for part in parts
            if part
        )

    def _spelled(self, name: str) -> str:
        return json.dumps(name, ensure_ascii=False)[1:-1] if '"NAME"' in self.call else name

    def _around_arguments(self, name: str) -> list[str]:
        return [part.replace("NAME", self._spelled(name)) for part in self.call.split("ARGUMENTS")]


def _listed_after(*openings: str, closing: str = "") -> Callable[[Functions], Parser]:
    """Calls in a JSON list after a tag. A model may leave out the tag and the brackets if they open its reply."""
    tagged = partial(TaggedCalls, read=read_json, openings=openings, closing=closing)
    return partial(LeadingCalls, read=read_json, starts=["[{", '{"name"', '{"arguments"'], otherwise=tagged)


def _in_tool_call_tags(read: Reader) -> Callable[[Functions], Parser]:
    return partial(TaggedCalls, read=read, openings=["<tool_call>"], closing="</tool_call>")


_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'
_XML_CALLS = ("<function=", "<arg_key>")
"""These are in Qwen3.5's, GLM-4.5's and Functionary's templates, which otherwise resemble Hermes' or Llama's."""

HERMES = ToolStyle(
    name="hermes",
    alias="granite4",
    is_in=has("<tool_call>", without=_XML_CALLS),
    parser=_in_tool_call_tags(read_json),
    tags=("<tool_call>", "</tool_call>"),
    call=f"<tool_call>\n{_JSON_CALL}\n</tool_call>",
    separator="\n",
)
QWEN_XML = ToolStyle(
    name="qwen3_xml",
    alias="qwen3_coder",
    is_in=has("<tool_call>", "<function=", "<parameter="),
    parser=_in_tool_call_tags(read_xml),
    constrained_parser=_in_tool_call_tags(partial(read_xml, is_constrained=True)),
    tags=HERMES.tags,
    call="<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
    arguments=NamedArguments(
        before_name="<parameter=", before_value=">\n", after_value="\n</parameter>\n", bare_strings=True
    ),
    separator="\n",
)
LLAMA = ToolStyle(
    name="llama3_json",
    is_in=has("<|start_header_id|>", "tool_calls", without=_XML_CALLS),
    parser=partial(LeadingCalls, read=read_objects, starts=["{"], tag="<|python_tag|>"),
    call='{"name": "NAME", "parameters": ARGUMENTS}',
    separator="; ",
)
MISTRAL = ToolStyle(
    name="mistral",
    is_in=has_either("[TOOL_CALLS]", "[AVAILABLE_TOOLS]"),
    parser=partial(TaggedCalls, read=read_mistral, openings=["[TOOL_CALLS]"]),
    tags=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    opening="[TOOL_CALLS][",
    call=_JSON_CALL,
    separator=", ",
    closing="]",
)
MISTRAL_7B = replace(MISTRAL, is_in=has("[TOOL_CALLS] ["), opening="[TOOL_CALLS] [")
LATER_MISTRAL = replace(
    MISTRAL,
    is_in=has("[TOOL_CALLS]", "[ARGS]"),
    opening="",
    call="[TOOL_CALLS]NAME[ARGS]ARGUMENTS",
    separator="",
    closing="",
)
GRANITE = replace(
    MISTRAL,
    name="granite",
    is_in=has("<|tool_call|>", "<|start_of_role|>"),
    parser=_listed_after("<|tool_call|>", "<tool_call>"),  # Granite 3.1 writes the second, despite its template.
    tags=("<|tool_call|>",),
    opening="<|tool_call|>[",
)
GRANITE_3_1 = replace(GRANITE, is_in=has("<|tool_call|>", "<|start_of_role|>tools<"), result_role="tool_response")
PHI = replace(
    MISTRAL,
    name="phi4_mini_json",
    is_in=has("<|/tool|>"),
    parser=_listed_after("<|tool_call|>", closing="<|/tool_call|>"),
    tags=("<|tool_call|>", "<|/tool_call|>"),
    opening="<|tool_call|>[",
    closing="]<|/tool_call|>",
)
PHI_FUNCTOOLS = replace(  # What the template that vLLM offers for Phi-4-mini asks for.
    PHI, is_in=has("functools["), parser=_listed_after("functools"), tags=(), opening="functools[", closing="]"
)
OLMO = ToolStyle(
    name="olmo3",
    is_in=has("<function_calls>", "<functions>", without=("<invoke",)),
    parser=partial(TaggedCalls, read=read_python, openings=["<function_calls>"], closing="</function_calls>"),
    tags=("<function_calls>", "</function_calls>"),
    opening="<function_calls>",
    call="NAME(ARGUMENTS)",
    arguments=NamedArguments(before_value="=", separator=", "),
    separator="\n",
    closing="</function_calls>",
)
HARMONY = ToolStyle(
    name="openai",
    is_in=has("<|channel|>", "<|message|>"),
    parser=None,
    tags=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"),
    call="<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
    arguments=JsonArguments((",", ":")),
    separator=None,
)

_STYLES = (HERMES, QWEN_XML, LLAMA, LATER_MISTRAL, MISTRAL_7B, MISTRAL, GRANITE_3_1, GRANITE, PHI_FUNCTOOLS, PHI, OLMO)
"""A template's style is the first of these that matches it. Harmony depends on the vocabulary too, so it is apart."""
TOOL_CALL_PARSERS = (
    "auto",
    *dict.fromkeys(name for style in (*_STYLES, HARMONY) for name in (style.name, style.alias) if name),
)
TOOL_TAGS = (*RESULT_TAGS, *(tag for style in _STYLES for tag in style.tags))


def find_tool_style(name: str, source: str) -> ToolStyle | None:
    """The style of that name, or with "auto" the one that the template teaches, if it is known."""
    candidates = [style for style in _STYLES if name in ("auto", style.name, style.alias)]
    return next((style for style in candidates if style.is_in(source)), None if name == "auto" else candidates[-1])
