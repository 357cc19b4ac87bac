"""Which of the offered tools a reply may call, and the grammar that forces it to."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from halfweight.chat.argument_syntax import JSON_ARGUMENTS
from halfweight.chat.call_readers import Functions
from halfweight.chat.messages import BadField, as_object, string_in
from halfweight.chat.tool_parsers import Parser
from halfweight.chat.tool_styles import ToolStyle
from halfweight.sampling_params import StructuredOutputsParams


@dataclass(frozen=True, kw_only=True)
class ToolChoice:
    """OpenAI's `tool_choice`: which tools a reply may call, and whether it must."""

    required: bool = False
    """Whether the reply must be a call."""
    names: Sequence[str] | None = None
    """The tools that may be called, or None for all. The model is shown all of them either way."""
    several: bool = True
    """Whether a reply may have more than one call."""
    is_named: bool = False
    """Whether the client named the one function to call. OpenAI's API then reports a plain stop."""


@dataclass(frozen=True)
class CallableTools:
    """A `ToolChoice`, for one conversation's tools and template."""

    choice: ToolChoice
    style: ToolStyle
    functions: Functions

    def lark(self) -> str:
        """Lark rules, of which `calls` matches the calls that a reply may make."""
        return self.style.lark(self.functions, several=self.choice.several)

    def parser(self, *, is_constrained: bool) -> Parser | None:
        create = (self.style.constrained_parser if is_constrained else None) or self.style.parser
        return create(self.functions) if create else None

    def constraint(self, answer: StructuredOutputsParams | None) -> StructuredOutputsParams | None:
        """The grammar for the reply: a tool call, or, unless one is required, the structured `answer` instead."""
        if not self.choice.required and answer is None:
            return None
        rules = self.lark()
        if self.choice.required or answer is None:
            return StructuredOutputsParams(grammar=f"start: calls\n{rules}", label="tools")
        lark = JSON_ARGUMENTS.value_lark(_answer_schema(answer), strict=answer.strict, label=answer.label)
        return StructuredOutputsParams(grammar=f"start: calls | answer\nanswer: {lark}\n{rules}", label="tools")


def read_functions(tools: Sequence[Any], choice: ToolChoice) -> dict[str, Mapping[str, Any]]:
    """The functions that may be called, by name."""
    functions: dict[str, Mapping[str, Any]] = {}
    for number, given in enumerate(tools):
        path = f"tools[{number}]"
        tool = as_object(given, path)
        if tool.get("type") not in ("function", None):
            raise BadField(f"{path}.type", tool["type"], "the only type is function")
        path += ".function"
        function = as_object(tool.get("function"), path)
        name = string_in(function, "name", path)
        if not name or name in functions:
            raise BadField(f"{path}.name", name, "give each tool a name of its own")
        if function.get("parameters") is not None:
            as_object(function["parameters"], f"{path}.parameters")
        functions[name] = function

    names = functions if choice.names is None else choice.names
    if unknown := [name for name in names if name not in functions]:
        raise BadField("tool_choice", unknown[0], "name a function that is in tools")
    if choice.required and not names:
        raise BadField("tool_choice", "required", "give tools as well")
    return {name: functions[name] for name in names}


def _answer_schema(answer: StructuredOutputsParams) -> Mapping[str, Any]:
    schema: Any = {"type": "object"} if answer.json_object else answer.json
    if isinstance(schema, str):
        try:
            schema = json.loads(schema)
        except (RecursionError, ValueError) as error:
            raise BadField(answer.label, schema, f"give a schema in valid JSON ({error})") from None
    if not isinstance(schema, Mapping):
        raise BadField("tools", "given", "beside tools, only a JSON schema can constrain the output: give one")
    return schema
